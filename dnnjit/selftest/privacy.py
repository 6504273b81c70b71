"""Text with nothing left in it that tells whose machine this is."""

from __future__ import annotations

import contextlib
import os
import platform
import pwd
import re
import sys
import tempfile

# Up to an absolute path's last slash. A word may precede it only as an option does, as in -I/opt/include.
_FOLDERS = re.compile(r"(?:(?<![\w./])|(?<=-[IL]))(?:/[^\s/'\"():,;]+)+/")


def anonymous(text: str) -> str:
    """Paths keep only their last part. The names of the user and the host go."""
    home, host = os.path.expanduser("~"), platform.node()
    # These are known whole, so they go even if they hold spaces.
    for folder in sorted({home, tempfile.gettempdir(), sys.prefix, *sys.path}, key=len, reverse=True):
        if folder.startswith("/") and folder != "/":
            text = re.sub(rf"{re.escape(folder.rstrip('/'))}(?![\w.-])", "/...", text)
    text = _FOLDERS.sub(".../", text)
    users = [os.path.basename(home), os.environ.get("USER", ""), os.environ.get("LOGNAME", "")]
    with contextlib.suppress(KeyError):  # a container's user may have no name
        users.append(pwd.getpwuid(os.getuid()).pw_name)
    names = {host: "HOST", host.partition(".")[0]: "HOST"} | dict.fromkeys(users, "USER")
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", names[name], text, flags=re.IGNORECASE)
    return text

"""The `dnnjit` command."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from dnnjit._errors import CompileError, DeviceError, Error
from dnnjit.cli.console import Status, complain, show_warning

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status."""
    from dnnjit.cli.app import app  # worker processes import this package, and need none of it

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            app(arguments, prog_name="dnnjit")
    except SystemExit as done:
        return int(done.code or 0)
    except (Error, OSError) as error:
        complain(error)
        return Status.FAILED if isinstance(error, CompileError | DeviceError) else Status.BAD_INPUT
    return Status.DONE

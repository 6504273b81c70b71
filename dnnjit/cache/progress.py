"""A line on the terminal while many kernels compile."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterable, Iterator

PATIENCE = 2.0  # seconds


def with_progress(binaries: Iterable[bytes], count: int) -> Iterator[bytes]:
    """Other threads stay quiet: whoever runs several compilations at once, as `warm` does, reports on them all."""
    is_seen = sys.stderr is not None and sys.stderr.isatty() and threading.current_thread() is threading.main_thread()
    start, line = time.monotonic(), ""
    try:
        for done, binary in enumerate(binaries, 1):
            if is_seen and time.monotonic() - start > PATIENCE:
                line = f"dnnjit: compiled {done} of {count} kernels"
                print(f"\r{line}", end="", file=sys.stderr, flush=True)
            yield binary
    finally:
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)

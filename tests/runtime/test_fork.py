"""A fork neither stalls another thread's work nor leaves the child waiting for that thread."""

import subprocess
import sys
from pathlib import Path


def test_forking_at_each_point_where_another_thread_holds_something():
    scenes = ["lazy_import", "cached_property", "compiler", "claim", "first_call"]
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-m", "tests.runtime.forking", *scenes]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=280)
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, scenes, "")

"""Environment variables and the log. A variable is read each time that it is needed."""

from __future__ import annotations

import functools
import importlib
import logging
import math
import os
from pathlib import Path

from dnnjit._errors import Error

MAX_THREADS = 1024
_CGROUPS = Path("/sys/fs/cgroup")


def template_folder() -> Path:
    return Path(importlib.import_module("dnnjit.templates").__path__[0])


def flag(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false", "no", "off")


def number(name: str, most: int) -> int | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    if not (text.isdecimal() and len(text) < 20 and 1 <= int(text) <= most):
        raise Error(f"{name} is {text!r}; it must be a whole number from 1 to {most}")
    return int(text)


def _quota(folder: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
        except (OSError, ValueError):  # absent, or "max"
            continue
        if quota > 0:
            return quota / period
    return math.inf


@functools.cache
def _cgroup_cores(root: Path = _CGROUPS, membership: Path = Path("/proc/self/cgroup")) -> int:
    """The tightest quota of this process's control group and those above it, in either version's layout."""
    folders = [root, root / "cpu"]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            folders += [root / ("cpu" if controllers else "") / part for part in (group, *group.parents)]
    return math.ceil(min(MAX_THREADS, *map(_quota, folders)))


def cores() -> int:
    """How many processors this process may keep busy."""
    return min(len(os.sched_getaffinity(0)), _cgroup_cores())


def threads() -> int:
    return number("DNNJIT_NUM_THREADS", MAX_THREADS) or cores()


@functools.cache
def _handler() -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("dnnjit: %(message)s"))
    return handler


def log() -> logging.Logger:
    """The logger `dnnjit`. DNNJIT_LOG_LEVEL sends it to standard error."""
    logger = logging.getLogger("dnnjit")
    if name := os.environ.get("DNNJIT_LOG_LEVEL", "").strip():
        level = {**logging.getLevelNamesMapping(), "OFF": logging.CRITICAL}.get(name.upper())
        if level is None:
            raise Error(f"DNNJIT_LOG_LEVEL is {name!r}; it must be debug, info, warning, error or off")
        logger.setLevel(level)
        logger.addHandler(_handler())
    return logger

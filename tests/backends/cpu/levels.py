"""The instruction sets, the best first."""

from dnnjit.backends.cpu.targets import host_targets
from tests.sweeps import slow

LEVELS = ("avx512bf16", "avx512vnni", "avx512", "avx2", "baseline")
OFFERED = [target.name.rpartition("-")[2] for target in host_targets()]


def at_every_level(*cases):
    """A case starts with the level at which it is quick. If the processor lacks that, its best stands in."""
    return [
        (level, *rest) if level == (quick if quick in OFFERED else OFFERED[0]) else slow(level, *rest)
        for quick, *rest in cases
        for level in LEVELS
    ]

"""The instruction sets, the best first."""

import re

from dnnjit.backends.cpu import source, targets
from dnnjit.backends.cpu.targets import host_targets
from tests.sweeps import slow

LEVELS = ("avx512bf16", "avx512vnni", "avx512", "avx2", "baseline")
OFFERED = [target.name.rpartition("-")[2] for target in host_targets()]


def imitate_vnni(monkeypatch):
    """By Intel's manual, the bytes of the first source are unsigned, and those of the second signed."""
    features, render = targets._host_features() | {"avx512_vnni"}, source.render
    instruction = r'asm volatile\("vpdpbusd %2, %1, %0" : "\+v"\(sums\) : "v"\((\w)\), "v"\((\w)\)\);'
    products = "".join(rf"sums += (\1 >> {at} & 255) * (\2 << {24 - at} >> 24);" for at in range(0, 32, 8))
    monkeypatch.setattr(targets, "_host_features", lambda: features)
    monkeypatch.setattr(
        source, "render", lambda *given, **named: re.sub(instruction, products, render(*given, **named))
    )


def at_every_level(*cases):
    """A case starts with the level at which it is quick. If the processor lacks that, its best stands in."""
    usable = OFFERED + ["avx512vnni"] * ("avx512" in OFFERED)
    return [
        (level, *rest) if level == (quick if quick in usable else OFFERED[0]) else slow(level, *rest)
        for quick, *rest in cases
        for level in LEVELS
    ]

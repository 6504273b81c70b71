"""Compiles the self-test's samples, and prints what is wrong with their code. It can run under another ROCm.

python -m tests.backends.gpu.families all|some ARCHITECTURE...
"""

import sys

import dnnjit
from dnnjit.selftest import families
from dnnjit.toolchain import code_objects


def faults(architectures, is_exhaustive):
    """Otherwise each architecture takes one sample of every family, and they take different ones."""
    for turn, architecture in enumerate(architectures):
        for family, samples in families().items():
            for sample in samples if is_exhaustive else [samples[turn % len(samples)]]:
                for kernel in sample.graph(dnnjit.create_handle(architecture)).kernels:
                    code = code_objects.read(kernel.binary, kernel.name)
                    if code.spills or code.scratch_bytes or code.architecture not in (None, architecture):
                        yield f"{architecture}, {family}, {sample.name}: {code.spills} spills on {code.architecture}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(sys.argv[2:], sys.argv[1] == "all")) or 0)

"""Compiles the self-test's samples, and prints what is wrong with their code. It can run under another ROCm.

python -m tests.backends.gpu.families all|some ARCHITECTURE...
"""

import re
import sys

import dnnjit
from dnnjit.backends.gpu.targets import gpu_target
from dnnjit.selftest import families
from dnnjit.toolchain import code_objects

DOUBLE_RATE = {"v_mfma_f32_16x16x32_f16", "v_mfma_f32_16x16x32_bf16", "v_mfma_i32_16x16x64_i8"}


def may_permute(target, sample, kernel):
    """Whether some exchange has no better instruction than ds_bpermute."""
    if kernel.schedule.startswith("attention") and ", fma" in kernel.schedule:  # each lane has a distance of its own
        return True
    # Before gfx950 nothing else reaches 32 lanes away, which only a whole wave's merge can do without.
    is_by_rows = kernel.schedule.startswith(("reduce by rows", "rows")) and "gradient" not in sample.name
    return target.wave == 64 and target.family != "cdna4" and not is_by_rows


def faults_of(target, sample, kernel):
    code = code_objects.read(kernel.binary, kernel.name)
    narrow = set(re.findall(r"v_mfma_\w+(?:16|i8)(?:_1k)?\b", code.disassembly))
    # A known fault: on GCN, the masks of attention's gradient push some scalar registers into a vector one.
    known = 16 * (target.family == "gcn" and kernel.schedule.startswith("attention") and "backward" in kernel.name)
    checks = {
        f"{code.spills} spills": (code.spills or 0) > known or code.scratch_bytes,
        f"built for {code.architecture}": code.architecture not in (None, target.name),
        "ds_bpermute": "ds_bpermute" in code.disassembly and not may_permute(target, sample, kernel),
        f"at half the rate: {narrow}": target.family == "cdna4" and not narrow <= DOUBLE_RATE,
    }
    return [fault for fault, is_found in checks.items() if is_found]


def faults(architectures, is_exhaustive):
    """Otherwise each architecture takes one sample of every family, and they take different ones."""
    for turn, architecture in enumerate(architectures):
        for family, samples in families().items():
            for sample in samples if is_exhaustive else [samples[turn % len(samples)]]:
                for kernel in sample.graph(dnnjit.create_handle(architecture)).kernels:
                    for fault in faults_of(gpu_target(architecture), sample, kernel):
                        yield f"{architecture}, {family}, {sample.name}: {fault}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(sys.argv[2:], sys.argv[1] == "all")) or 0)

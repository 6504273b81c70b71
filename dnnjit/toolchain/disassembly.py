"""What a stretch of AMD machine code does, counted from its disassembly."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_YARDSTICK = 8192  # multiply-adds: one 32x32x8 MFMA, or two of 16x16x16
_MATRIX = re.compile(r"v_(?:mfma|wmma)_\w+?_(\d+)x(\d+)x(\d+)")
_FUSED = re.compile(r"v_(?:dual_)?(?:(pk_fma|dot2)|(dot4)|fmac?_(?:f|mix)|mac_f)")
_GLOBAL = re.compile(r"(?:buffer|global|flat)_(load|store)_(\w+)")
_LDS_READ = re.compile(r"ds_(?:read|load)(2|_2addr)?\w*?_([biu]\d+)")
_WAIT = re.compile(r"vmcnt\((\d+)\)|s_wait_loadcnt (\w+)")
_BRANCH = re.compile(r"s_c?branch\w* (-?\d+)")


class Instruction(NamedTuple):
    address: int
    text: str


@dataclass(frozen=True)
class Counts:
    """Instructions as they stand in the code, each counted once however often it runs."""

    instructions: int
    matrix_instructions: int
    multiply_adds: int  # of a whole wave: by matrix instructions or, in a kernel with none, by fused ones
    alu: int  # the other vector ALU instructions
    barriers: int
    global_loads: dict[int, int]  # bytes a lane -> instructions
    global_stores: dict[int, int]
    lds_reads: int
    lds_writes: int
    lds_read_bytes: int  # by a whole wave
    longest_matrix_run: int  # of matrix instructions with no access to memory or LDS between them
    waits_for_own_loads: int  # for a global load from this same stretch

    @property
    def alu_per_8192(self) -> float | None:
        """Other vector ALU instructions for every 8,192 multiply-adds."""
        return self.alu * _YARDSTICK / self.multiply_adds if self.multiply_adds else None

    @property
    def lds_bytes_per_8192(self) -> float | None:
        """Bytes read from LDS for every 8,192 multiply-adds."""
        return self.lds_read_bytes * _YARDSTICK / self.multiply_adds if self.multiply_adds else None

    @property
    def bytes_per_load(self) -> float | None:
        loads = sum(self.global_loads.values())
        return sum(size * number for size, number in self.global_loads.items()) / loads if loads else None


def count(code: Sequence[Instruction], wave: int, *, is_matrix_kernel: bool) -> Counts:
    texts = [instruction.text for instruction in code]
    work = [_multiply_adds(text, wave, is_matrix_kernel) for text in texts]
    accesses = [(found[1], _width(found[2])) for found in map(_GLOBAL.match, texts) if found]
    return Counts(
        instructions=len(texts),
        matrix_instructions=sum(map(is_matrix, texts)),
        multiply_adds=sum(work),
        alu=sum(text.startswith("v_") and not done for text, done in zip(texts, work)),
        barriers=sum(text.split()[0] in ("s_barrier", "s_barrier_wait") for text in texts),
        global_loads=dict(Counter(width for kind, width in accesses if kind == "load")),
        global_stores=dict(Counter(width for kind, width in accesses if kind == "store")),
        lds_reads=sum(text.startswith(("ds_read", "ds_load")) for text in texts),
        lds_writes=sum(text.startswith(("ds_write", "ds_store")) for text in texts),
        lds_read_bytes=wave * sum(_width(x[2]) * (2 if x[1] else 1) for x in map(_LDS_READ.match, texts) if x),
        longest_matrix_run=_longest_matrix_run(texts),
        waits_for_own_loads=_waits_for_own_loads(texts),
    )


def _longest_matrix_run(texts: Sequence[str]) -> int:
    """A loop's last run goes on into its first."""
    runs = [0]
    for text in texts:
        if text.startswith("ds_") or _GLOBAL.match(text):
            runs.append(0)
        runs[-1] += is_matrix(text)
    return max(runs[0] + runs[-1], *runs) if len(runs) > 1 else runs[0]


def _waits_for_own_loads(texts: Sequence[str]) -> int:
    """Loads return in order, and a wait says how many may still be under way."""
    started = waits = 0
    for text in texts:
        started += bool((access := _GLOBAL.match(text)) and access[1] == "load")
        waits += bool((wait := _WAIT.search(text)) and int(wait[1] or wait[2], 0) < started)
    return waits


def is_matrix(text: str) -> bool:
    return bool(_MATRIX.match(text))


def find_hot_code(code: Sequence[Instruction], wave: int, *, is_matrix_kernel: bool) -> tuple[slice, bool] | None:
    """Where the work is done, and whether that is a loop.

    This is the innermost loop with the most multiply-adds, widened to any loop around it that has no more of them:
    a step's loads may lie on such a longer way round. Of two such loops the shorter is the main one, since the other
    tests a mask's edges. An unrolled kernel is taken from its first matrix instruction to its last. A kernel with no
    multiply-adds gives its longest loop, if it has one.
    """
    work = [_multiply_adds(instruction.text, wave, is_matrix_kernel) for instruction in code]
    loops = _loops(code)
    working = [loop for loop in loops if any(work[loop])] or ([] if is_matrix_kernel else loops)
    spans = [(sum(work[loop.start : loop.stop]), loop.stop - loop.start, loop) for loop in working]
    innermost = [
        (done, length, loop)
        for done, length, loop in spans
        if not any(less < done and loop.start <= inner.start and inner.stop <= loop.stop for less, _, inner in spans)
    ]
    if innermost:
        most = max(done for done, _, _ in innermost)
        equals = [loop for done, _, loop in innermost if done == most]
        widest = [a for a in equals if not any(b != a and b.start <= a.start and a.stop <= b.stop for b in equals)]
        return (min if most else max)(widest, key=lambda loop: loop.stop - loop.start), True
    positions = [position for position, done in enumerate(work) if done]
    return (slice(positions[0], positions[-1] + 1), False) if positions else None


def _loops(code: Sequence[Instruction]) -> list[slice]:
    """Backward branches that close a cycle. The compiler also branches back from blocks that it put out of line."""
    position_of = {instruction.address: position for position, instruction in enumerate(code)}
    targets = {}
    for position, (address, text) in enumerate(code):
        if found := _BRANCH.match(text):
            dwords = (int(found[1]) + 0x8000) % 0x10000 - 0x8000
            targets[position] = position_of.get(address + 4 + 4 * dwords, len(code))

    def reaches(start: int, end: int) -> bool:
        reached = {start}
        for position in range(start, end):
            if position in reached:
                reached.add(targets.get(position, position))
                if not code[position].text.startswith(("s_branch", "s_endpgm")):
                    reached.add(position + 1)
        return end in reached

    spans: list[slice] = []
    for start, end in sorted((start, end) for end, start in targets.items() if start <= end and reaches(start, end)):
        # Branches that share a head, or whose spans cross, belong to one loop.
        crossed = next((span for span in spans if span.start <= start < span.stop <= end), None)
        if crossed:
            spans.remove(crossed)
        spans.append(slice(crossed.start if crossed else start, end + 1))
    return spans


def _multiply_adds(text: str, wave: int, is_matrix_kernel: bool) -> int:
    if is_matrix_kernel:
        found = _MATRIX.match(text)
        return int(found[1]) * int(found[2]) * int(found[3]) if found else 0
    return wave * sum(4 if found[2] else 2 if found[1] else 1 for found in _FUSED.finditer(text))


def _width(kind: str) -> int:
    """Bytes a lane, from the end of a mnemonic in CDNA's spelling (`dwordx4`) or RDNA's (`b128`)."""
    if found := re.search(r"dword(?:x(\d))?", kind):
        return 4 * int(found[1] or 1)
    if found := re.search(r"(?:^|_)[biu](\d+)", kind):
        return int(found[1]) // 8
    return 1 if "byte" in kind else 2

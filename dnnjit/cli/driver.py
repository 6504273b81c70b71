"""`dnnjit driver`: MIOpenDriver's commands, with the output lines that scripts look for."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Sequence

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError
from dnnjit._spec import Role
from dnnjit.cli.console import Status, complain, say
from dnnjit.cli.inputs import open_handle
from dnnjit.cli.running import Run, traffic
from dnnjit.cli.sampling import operations
from dnnjit.frontends.miopen import command_problems, find_commands
from dnnjit.frontends.miopen.builders import BACKWARD, BIAS, DATA, FORWARD, WEIGHTS, Convolution, DriverLine, Problem
from dnnjit.frontends.miopen.flags import COMMANDS, FLAGS, Command, Use
from dnnjit.frontends.miopen.layers import Changes

# MIOpenDriver's limits on the rms error over the largest magnitude.
_TOLERANCES = {DataType.FLOAT: 1.5e-6, DataType.INT8: 1.5e-6, DataType.HALF: 8.2e-3, DataType.BFLOAT16: 6.56e-2}
_TILED = 10  # MIOpenDriver's allowance for the implicit-GEMM convolutions, which these are
_STATS_NAMES = {FORWARD: "fwd-conv", DATA: "bwdd-conv", WEIGHTS: "bwdw-conv"}
_PRELU_OUTPUTS = {
    "y": "Forward PReLU",
    "dx": "Backward PReLU Input Gradient",
    "dweight": "Backward PReLU Weight Gradient",
}
_LAYERS = {"activ": "Activation", "pool": "Pooling", "prelu": "PReLU", "CBAInfer": "Fused Op"}


def _stats_lines(shapes: Convolution, direction: str, run: Run, ms: float) -> Iterator[str]:
    taps, pixels = shapes.windows.taps, shapes.windows.sizes
    columns = "name, n, c, ho, wo, x, y, k" if len(taps) == 2 else "name  , n, c, do, ho, wo, z, y, x, k"
    yield f"stats: {columns}, flopCnt, bytesRead, bytesWritten, GFLOPs, GB/s, timeMs"
    name = f"{_STATS_NAMES[direction]}{'x'.join(map(str, taps))}u{shapes.windows.stride[0]}"
    sizes = ", ".join(map(str, [*shapes.x.dims[:2], *pixels, *taps, shapes.y.dims[1]]))
    work, read, written = operations(run.spec), traffic(run.spec, (Role.INPUT,)), traffic(run.spec, (Role.OUTPUT,))
    rates = f"{work / ms / 1e6:.0f}, {(read + written) / ms / 1e6:.0f}"
    yield f"stats: {name}, {sizes},  {work}, {read}, {written}, {rates}, {ms:f}"


def _timing_lines(line: DriverLine, direction: str, run: Run) -> Iterator[str]:
    command = line.command
    launch, iterations = run.launcher(), max(command.integer("iter", 0) - 1, 1)
    run.device.time(launch, 0)  # the first launch is left out, as MIOpenDriver does
    start = time.perf_counter()
    samples = [1e3 * run.device.time(launch, 0) for _ in range(iterations)]
    wall_ms, mean_ms = 1e3 * (time.perf_counter() - start) / iterations, max(statistics.fmean(samples), 1e-6)
    repeats = f", for {iterations} iterations."
    if command.base == "conv":
        wall = f"{direction} Conv. Elapsed: {wall_ms:f} ms"
        kernel = [f"GPU Kernel Time {direction} Conv. Elapsed: {mean_ms:f} ms (average)"]
        kernel += _stats_lines(Convolution(line), direction, run, mean_ms) if direction != BIAS else ()
    elif command.base == "bnorm":
        way = "Forward" if direction == FORWARD else "Backwards"
        wall = f"{way} GPU Batch Norm Elapsed: {wall_ms:f} ms{repeats}"
        kernel = [
            f"GPU Kernel Min Time {way} Batch Normalization Elapsed: {min(samples):f} ms",
            f"GPU Kernel Avg Time {way} Batch Normalization Elapsed: {mean_ms:f} ms{repeats}",
        ]
    else:
        wall = f"{direction} {_LAYERS[command.base]} Elapsed: {wall_ms:f} ms"
        kernel = [f"GPU Kernel Time {direction} {_LAYERS[command.base]} Elapsed: {mean_ms:f} ms"]
    yield from [f"Wall-clock Time {wall}"] * bool(command.integer("wall", 0, 2)) + kernel


def _tolerance(command: Command, direction: str, output: str) -> float | None:
    """Where MIOpenDriver has none that is documented, the check of each element stands alone."""
    if command.base in ("conv", "prelu"):
        return (
            _TOLERANCES[command.dtype]
            * (2 if output in ("dw", "dweight") else 1)
            * (_TILED if command.base == "conv" else 1)
        )
    if command.base == "bnorm" and direction == FORWARD:
        return 1e-4 if command.dtype is DataType.FLOAT else 5e-4
    return None


def _verify(command: Command, direction: str, run: Run) -> bool:
    verdict = run.check()
    if run.trial.coverage:
        say(f"Comparing {run.trial.coverage} with the CPU reference (-V 2 compares all)")
    if not verdict.ok:
        complain(verdict)
    passed, is_close_everywhere = [], True
    for tensor, result in verdict.comparisons.items():
        tolerance = _tolerance(command, direction, tensor.get_name())
        is_close = tolerance is None or result.rms_error < tolerance
        is_sound = is_close and result.ok and tensor not in verdict.strays
        passed.append(is_sound and not result.weakness)
        is_close_everywhere &= is_close
        figures = f"{result.rms_error:g} {'<' if is_close else '>'} {tolerance or 0:g}"
        if command.base in ("conv", "prelu"):
            way, _, of = direction.partition(" ")
            what = _PRELU_OUTPUTS[tensor.get_name()] if command.base == "prelu" else f"{way} Convolution {of}".strip()
            cause = (
                f"{result.mismatches} elements are out of bounds" if not result.ok else "it wrote outside its output"
            )
            failure = f"FAILED: {cause} ({figures})" if is_close else f"FAILED: {figures}"
            failure = f"INCONCLUSIVE: {result.weakness} ({figures})" if is_sound else failure
            say(what, f"Verifies OK on CPU reference ({figures})" if passed[-1] else failure)
        elif not is_close:
            complain(f"{tensor}: its rms error is {figures}")
    failure = "INCONCLUSIVE" if verdict.is_inconclusive and is_close_everywhere else "FAILED"
    if command.base == "bnorm":
        what = "Backwards Prop Batch Norm" if direction == BACKWARD else "Forward Batch Norm"
        say(what, "Verifies on CPU and GPU." if all(passed) else failure)
    elif command.base not in ("conv", "prelu"):
        layer = "Pooling" if command.base == "pool" else "Activation"
        say(direction, layer, "Verifies on CPU and GPU" if all(passed) else failure)
    return all(passed)


def _run(line: DriverLine, problem: Problem) -> bool:
    command = line.command
    level = command.integer("verify", 0, 2)
    run = Run(problem.graph, checks_all=level == 2)
    if command.switch("time"):
        for text in _timing_lines(line, problem.direction, run):
            say(text)
        run.trial.reset()
    elif not level:
        run.device.time(run.launcher(), 0)
    return not level or _verify(command, problem.direction, run)


def _say_flags(base: str) -> None:
    say("Commands:", ", ".join(name for name, (own, _) in COMMANDS.items() if own == base))
    remarks = {Use.READ: "", Use.IGNORED: "ignored", Use.FIXED: "no other value is supported"}
    flags = FLAGS[base]
    long = (flag for spelling, flag in flags.items() if spelling.startswith("--"))
    for flag in sorted(long, key=lambda flag: flag.use.value):
        short = "".join(f" {s}" for s, other in flags.items() if other.name == flag.name and not s.startswith("--"))
        say(f"  --{flag.name + short:<26}{flag.default:<20}{remarks[flag.use]}".rstrip())


def driver(words: Sequence[str], device: str | None) -> Status:
    # The words may be a pasted line, with the program's name and a log's prefix.
    text = " ".join(words)
    if not (words := next((found for _, found in find_commands(text.splitlines())), text).split()):
        raise GraphError(f"give a command: {', '.join(FLAGS)}")
    if words[0] in COMMANDS and {"--help", "-h", "-?"} & set(words):
        _say_flags(COMMANDS[words[0]][0])
        return Status.DONE
    command, handle = Command(words), open_handle(device)
    handle.device.require_execution()
    for flag, most in (("iter", 10**6), ("verify", 2), ("time", 1), ("wall", 2)):
        command.integer(flag, 0, most)
    problems = command_problems(command, Changes(), handle)
    say("MIOpenDriver", *words)
    line = DriverLine(command, Changes(), handle)
    return Status.of(failed=[problem for problem in problems if not _run(line, problem)])

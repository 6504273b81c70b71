"""`dnnjit inspect`: what a graph was compiled into."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dnnjit._errors import Error
from dnnjit._files import check_replaceable, write_whole
from dnnjit._spec import Role
from dnnjit._text import printable
from dnnjit.backends.gpu.targets import GpuTarget
from dnnjit.cli.console import Status, complain, counted, say, say_fields, say_json, size
from dnnjit.cli.inputs import Inputs, Job
from dnnjit.graph.explanation import explain
from dnnjit.graph.kernels import Kernel
from dnnjit.profiling.estimates import Estimate, estimate
from dnnjit.runtime.devices.base import Device
from dnnjit.runtime.plan import Plan
from dnnjit.toolchain import code_objects
from dnnjit.toolchain.code_objects import CodeObject
from dnnjit.toolchain.disassembly import Counts

VERSION = 1  # of the JSON and of launches.json
_LAUNCHES = re.compile(rb'\{\s*"version": \d+,\s*"device": "[^"]*",\s*"architecture": ')


def _code_object(kernel: Kernel, device: Device) -> CodeObject | None:
    is_host_code = device.name == "cpu" or device.name.startswith("sim:")
    return None if is_host_code else code_objects.read(kernel.binary, kernel.name)


def _estimates(plan: Plan, device: Device, codes: list[CodeObject | None]) -> list[Estimate | None]:
    if not isinstance(device.target, GpuTarget):
        return [None] * len(codes)
    return [estimate(plan, step, device.target, code.hot if code else None) for step, code in zip(plan.steps, codes)]


def _counts(counts: Counts | None) -> dict[str, Any] | None:
    if counts is None:
        return None
    return asdict(counts) | {"alu_per_8192": counts.alu_per_8192, "bytes_per_load": counts.bytes_per_load}


def _kernel_facts(kernel: Kernel, code: CodeObject | None, guess: Estimate | None) -> dict[str, Any]:
    resources = None
    if code:
        resources = {
            key: value for key, value in vars(code).items() if key not in ("name", "parameters", "disassembly")
        }
        resources |= {"whole": _counts(code.whole), "hot": _counts(code.hot)}
    facts = {key: getattr(kernel, key) for key in ("name", "nodes", "reason", "schedule", "grid", "block")}
    facts |= {"purpose": kernel.purpose, "notes": sorted(kernel.notes), "code_object": resources}
    return facts | {"estimate": guess and guess._asdict()}


def _describe_counts(counts: Counts) -> str:
    def accesses(by_width: dict[int, int], noun: str) -> list[str]:
        return [f"{counted(number, noun)} of {width} B" for width, number in sorted(by_width.items(), reverse=True)]

    ratio = "" if counts.alu_per_8192 is None else f" ({counts.alu_per_8192:.2f} per 8,192 multiply-adds)"
    return ", ".join(
        [
            counted(counts.instructions, "instruction"),
            f"{counts.matrix_instructions} matrix",
            f"{counts.alu} other ALU{ratio}",
            *accesses(counts.global_loads, "load"),
            *accesses(counts.global_stores, "store"),
            f"{counts.lds_reads} LDS reads, {counts.lds_writes} LDS writes",
            counted(counts.barriers, "barrier"),
        ]
    )


def _kernel_fields(kernel: Kernel, code: CodeObject | None, guess: Estimate | None) -> Iterator[tuple[str, object]]:
    yield "launch", f"grid {'x'.join(map(str, kernel.grid))}, block {'x'.join(map(str, kernel.block))}"
    if guess:
        clocks = ", ".join(f"{name} {count:,}" for name, count in guess.clocks.items())
        yield "bound by", f"{guess.bound} (an estimate: clocks for {clocks}; rounds {guess.fill:.0%} full)"
    if code is None:
        return
    registers = {"vector": code.vector_registers, "scalar": code.scalar_registers, "spilled": code.spills}
    yield "registers", ", ".join(f"{number} {kind}" for kind, number in registers.items() if number is not None)
    yield "memory", f"{size(code.lds_bytes + kernel.scratch)} of LDS, {size(code.scratch_bytes)} of scratch"
    if code.waves_per_simd:
        yield "occupancy", f"{counted(code.waves_per_simd, 'wave')} per SIMD"
    if code.hot:
        yield "hot loop" if code.hot_is_loop else "hot stretch", _describe_counts(code.hot)
    if code.whole:
        yield "in all", _describe_counts(code.whole)


def _dump(job: Job, device: Device, codes: list[CodeObject | None], folder: Path) -> dict[str, Any]:
    """Files are named by the graph's hash, so that no name from the input becomes a path."""
    graph, stem = job.graph, job.graph.key()[:12] + "-dynamic" * job.graph._is_dynamic
    resolved = graph._resolved()

    def write(name: str, data: bytes) -> str:
        write_whole(folder / name, data)
        return name

    launches = []
    for at, (kernel, code) in enumerate(zip(graph.kernels, codes)):
        name = f"{stem}-{at}-{kernel.name}"
        extension = "so" if code is None else "hsaco" if code.architecture else "cubin"
        arguments = [{key: value for key, value in vars(x).items() if value is not None} for x in kernel.arguments]
        for argument, parameter in zip(arguments, code.parameters if code else ()):
            argument |= {"parameter_offset": parameter.offset, "parameter_size": parameter.size}
        if code and code.disassembly:
            write(f"{name}.s", code.disassembly.encode())
        launches.append(
            {
                "kernel": kernel.name,
                "source": write(f"{name}.{'cpp' if device.name == 'cpu' else 'hip'}", kernel.source.encode()),
                "code_object": write(f"{name}.{extension}", kernel.binary),
                "purpose": kernel.purpose,
                "grid": kernel.grid,
                "block": kernel.block,
                "dynamic_shared_bytes": kernel.scratch,
                "arguments": arguments,
            }
        )
    tensors = [
        {"uid": tensor.get_uid(), "name": tensor.get_name(), "role": spec.role.value, "dtype": spec.dtype.value}
        | {"dims": spec.dims, "strides": spec.strides, "nbytes": spec.nbytes, "alignment": spec.alignment}
        | ({} if spec.ragged_offset is None else {"ragged_offset_uid": resolved.tensors[spec.ragged_offset].get_uid()})
        for tensor, spec in zip(resolved.tensors, resolved.spec.tensors)
        if spec.role not in (Role.VIRTUAL, Role.CONSTANT)
    ]
    about = {"name": job.name, "origin": job.origin, "graph": write(f"{stem}.json", graph.to_json().encode())}
    return about | {"workspace_bytes": graph.get_workspace_size(), "tensors": tensors, "launches": launches}


def inspect(inputs: Inputs, device: Device, as_json: bool, folder: Path | None) -> Status:
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        check_replaceable(folder / "launches.json", "an earlier dump's", _LAUNCHES.match)
    reports, dumps = [], []
    for job in inputs.jobs:
        graph = job.graph
        try:
            kernels = graph.kernels
            codes = [_code_object(kernel, device) for kernel in kernels]
        except Error as error:
            complain(error, job.origin)
            continue
        about = {"name": job.name, "origin": job.origin, "key": graph.key(), "explanation": graph.explain()}
        guesses = _estimates(graph._plan(), device, codes)
        facts = list(map(_kernel_facts, kernels, codes, guesses))
        reports.append(about | {"workspace_bytes": graph.get_workspace_size(), "kernels": facts})
        if folder:
            dumps.append(_dump(job, device, codes, folder))
        if not as_json:
            names = [printable(node.name) for node in graph._nodes]
            for line in (
                job.origin,
                *explain(printable(graph.get_name() or "graph"), graph._plan(), names).split("\n"),
            ):
                say(line)
            for kernel, code, guess in zip(kernels, codes, guesses):
                say(f"  {kernel.name} ({kernel.purpose})")
                say_fields(_kernel_fields(kernel, code, guess), "    ")
            say()
    header = {"version": VERSION, "device": device.name, "architecture": device.architecture}
    if as_json:
        say_json(header | {"graphs": reports})
    if folder and dumps:
        write_whole(folder / "launches.json", json.dumps(header | {"graphs": dumps}, indent=1).encode())
    return Status.of(failed=len(reports) < len(inputs.jobs), bad_input=inputs.errors)

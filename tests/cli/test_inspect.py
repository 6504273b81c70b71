import ctypes
import json
import math

import numpy as np
import pytest

import dnnjit
from dnnjit.graph.verification import Trial
from dnnjit.interop.miopen import problems
from dnnjit.toolchain import code_objects
from tests.cli.commands import CONV, MATRIX
from tests.toolchain.toolchains import needs_hiprtc


@needs_hiprtc
def test_an_amd_kernel_is_read_from_its_code_object(cli, lines, tmp_path):
    command = ("inspect --arch gfx942 --fuse bias,relu --layout NHWC", lines(MATRIX))
    (graph,) = cli(*command, "--json --dump", tmp_path / "dump").json()["graphs"]
    (code,) = (kernel["code_object"] for kernel in graph["kernels"] if kernel["purpose"] == "main")
    assert code["hot"]["matrix_instructions"] > 0
    assert code["vector_registers"] > 0
    out = cli(*command).out
    for text in (f"{code['vector_registers']} vector", "of LDS", "per SIMD", "per 8,192 multiply-adds", "relu"):
        assert text in out

    (dumped,) = json.loads((tmp_path / "dump/launches.json").read_text())["graphs"]
    for launch in dumped["launches"]:
        found = code_objects.read((tmp_path / "dump" / launch["code_object"]).read_bytes(), launch["kernel"])
        assert [x["parameter_offset"] for x in launch["arguments"]] == [p.offset for p in found.parameters]
        assert launch["kernel"] in (tmp_path / "dump" / launch["source"]).read_text()


def test_a_dump_is_enough_to_launch_the_kernels_without_dnnjit(cli, tmp_path):
    g = problems(CONV, fuse=["bias", "relu"])[0].graph.set_name("../../outside")
    (path := tmp_path / "g.json").write_text(g.to_json())
    cli("inspect --arch cpu", path, "--dump", folder := tmp_path / "dump")
    (dumped,) = json.loads((folder / "launches.json").read_text())["graphs"]

    def aligned(memory):
        return memory.ctypes.data + -memory.ctypes.data % 256

    trial, workspace = Trial(g), np.empty(dumped["workspace_bytes"] + 256, np.uint8)
    addresses = {tensor.get_uid(): array.ctypes.data for tensor, array in trial.pack.items()}
    assert addresses.keys() == {tensor["uid"] for tensor in dumped["tensors"]}
    value = {
        "tensor": lambda x: addresses[x["uid"]],
        "workspace": lambda x: aligned(workspace) + x["offset"],
        "number": lambda x: x["number"],
    }
    for launch in dumped["launches"]:
        function = ctypes.CDLL(folder / launch["code_object"])[launch["kernel"]]
        function.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p]
        slots = np.array([value[x["kind"]](x) for x in launch["arguments"]], np.uint64)
        scratch = np.empty(launch["dynamic_shared_bytes"] + 256, np.uint8)
        for task in range(np.prod(launch["grid"])):
            function(slots.ctypes.data, task, aligned(scratch))
    assert trial.check().ok


@needs_hiprtc
@pytest.mark.parametrize(
    ("sizes", "bound"),
    [((4096, 4096, 4096), "matrix rate"), ((2, 4096, 8192), "memory"), ((64, 128, 64), "idle compute units")],
)
def test_what_bounds_a_kernel_is_shown_as_an_estimate(sizes, bound, cli, tmp_path):
    rows, depth, width = sizes
    g = dnnjit.Graph(io_data_type="bfloat16")
    g.matmul(g.tensor([rows, depth]), g.tensor([depth, width], [1, depth])).set_output(True)
    (path := tmp_path / "g.json").write_text(g.to_json())
    (graph,) = cli("inspect --arch gfx942 --json", path).json()["graphs"]
    estimate = graph["kernels"][0]["estimate"]
    assert estimate["bound"] == bound
    if bound == "matrix rate":
        assert estimate["clocks"][bound] == math.ceil(rows * depth * width / 304 / 1024)
    assert f"{bound} (an estimate" in cli("inspect --arch gfx942", path).out

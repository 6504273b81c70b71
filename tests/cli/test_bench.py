"""`bench` and `driver`, which both verify and time."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from dnnjit import reference
from dnnjit.cli import running
from dnnjit.interop.miopen import problems
from dnnjit.runtime.executor import Executor
from tests.cli.commands import CONV, RELU, start
from tests.support import handle
from tests.toolchain.toolchains import needs_hiprtc

NUMBER = r"[\d.e+-]+"


def test_bench_reports_time_rate_and_share(cli, lines, tmp_path):
    path, chart = lines(CONV, RELU, CONV), tmp_path / "chart.svg"
    report = cli("bench --json --seconds 0.001 --forward --fuse bias,relu --batch 3", path, "--chart", chart).json()
    conv, relu = report["problems"]
    assert (conv["origin"], conv["count"], conv["verified"], conv["sampled"]) == (f"{path}:1", 2, True, None)
    assert conv["operations"] == 2 * 3 * 8 * 6 * 6 * 4 * 3 * 3
    assert conv["bytes"] == 4 * (3 * 4 * 36 + 8 * 4 * 9 + 8 + 3 * 8 * 36)
    assert conv["gflops"] == pytest.approx(conv["operations"] / conv["seconds"] / 1e9)
    (bandwidth,) = report["limits"]["gb_per_second"].values()
    shares = (conv["gflops"] / report["limits"]["gflops"]["float32"], conv["gb_per_second"] / bandwidth)
    assert conv["share_of_limit"] == pytest.approx(max(shares))
    assert relu["limited_by"] == "memory"
    assert conv["name"] in [element.text for element in ElementTree.parse(chart).iter()]


def test_bench_tunes_and_prints_a_table(cli, lines):
    out = cli("bench --tune --seconds 0.001", lines(RELU)).out
    assert re.search(rf"activ fwd 2x3x4x4 mode 3 +ok +{NUMBER} +- +{NUMBER} +\d+% memory", out)
    assert "1 of 1 problem verified" in out
    assert "0 tuning records" not in cli("cache info").out


def test_the_simulator_verifies_and_gives_no_time(cli, lines):
    (result,) = cli("bench --json --device sim:gfx942", lines(RELU)).json()["problems"]
    assert (result["verified"], result["seconds"]) == (True, None)


@needs_hiprtc
def test_timing_on_a_gpu_against_a_stand_in_driver():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("on_stand_in.py"),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_problem_too_large_for_memory_fails_alone(cli, lines):
    done = cli("bench --seconds 0", lines("activ -F 1 -n 1000000 -H 1000 -W 1000", RELU), status=1)
    assert "more than half of this machine's" in done.err
    assert "1 of 2 problems verified" in done.out


@pytest.fixture(params=[math.nan, 0.01])
def one_wrong_element(request, monkeypatch):
    """Every execution spoils the last element of its last array, which is an output."""
    execute = Executor.__call__

    def spoiled(self, pack, *rest):
        execute(self, pack, *rest)
        array = list(pack.values())[-1]
        array[(-1,) * array.ndim] += request.param

    monkeypatch.setattr(Executor, "__call__", spoiled)


def test_bench_reports_one_wrong_element(cli, lines, one_wrong_element):
    done = cli("bench --json --forward", lines(CONV), status=1)
    (result,) = done.json()["problems"]
    assert (result["verified"], result["seconds"]) == (False, None)
    assert "lines.txt:1: error: wrong result: tensor 'y': 1 out of bounds, the first at (1, 7, 5, 5)" in done.err


@pytest.mark.parametrize(("line", "verdict"), [(f"{CONV} -F 1", "Forward Convolution"), (RELU, "Forward Activation")])
def test_driver_reports_one_wrong_element(cli, one_wrong_element, line, verdict):
    out = cli("driver", line, "-t 1", status=1).out
    assert f"{verdict} FAILED" in out
    assert "Verifies" not in out


def test_an_inconclusive_check_is_never_called_verified(cli, lines, monkeypatch):
    evaluate = reference.evaluate

    def unbounded(*given):
        return {at: reference.Estimate(y.value, y.bound + np.inf) for at, y in evaluate(*given).items()}

    monkeypatch.setattr(reference, "evaluate", unbounded)
    out = cli("bench --seconds 0", lines(RELU), status=1).out
    assert "3  inconclusive" in out and "0 of 1 problem verified and 1 inconclusive" in out
    (result,) = cli("bench --json --seconds 0", lines(RELU), status=1).json()["problems"]
    assert not result["verified"] and "no finite bound" in result["inconclusive"]
    for line in (RELU, f"{CONV} -F 1"):
        out = cli("driver", line, status=1).out
        assert "INCONCLUSIVE" in out and "Verifies" not in out


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["-F 1 -s 1 -r 1", "-F 0 -b 1", "-F 0 -b 1 -s 1"])
def test_sums_over_a_large_batch_are_verified_though_signed_data_cancels(cli, direction):
    assert "Verifies" in cli("driver bnorm -n 256 -c 2 -H 112 -W 112 -m 1", direction).out


def test_bench_times_a_bundle_without_a_compiler(cli, lines, tmp_path):
    cli("warm", path := lines(RELU), "--bundle", bundle := tmp_path / "b")
    bare = {"DNNJIT_BUNDLE": str(bundle), "CXX": "no-such-compiler", "DNNJIT_CACHE_DIR": str(tmp_path / "cache")}
    process = start("bench", path, "--seconds", "0.001", "--chart", tmp_path / "c.svg", env=os.environ | bare)
    out, err = process.communicate()
    assert process.returncode == 0 and "limits cannot be measured" in err, err
    assert re.search(rf"mode 3 +ok +{NUMBER} +- +{NUMBER}\n", out) and "1 of 1 problem verified\n" in out


def test_driver_prints_miopens_lines_for_a_convolution(cli):
    out = cli("driver ./bin/MIOpenDriver", CONV, "-t 1 -i 2").out.splitlines()
    assert out[0] == f"MIOpenDriver {CONV} -t 1 -i 2"
    expected = []
    for direction, name, verdict, tolerance, read, written in (
        ("Forward", "fwd", "Forward Convolution", "1.5e-05", 2304, 2304),
        ("Backward Data", "bwdd", "Backward Convolution Data", "1.5e-05", 3456, 1152),
        ("Backward Weights", "bwdw", "Backward Convolution Weights", "3e-05", 3456, 1152),
    ):
        expected += [
            rf"GPU Kernel Time {direction} Conv\. Elapsed: {NUMBER} ms \(average\)",
            "stats: name, n, c, ho, wo, x, y, k, flopCnt, bytesRead, bytesWritten, GFLOPs, GB/s, timeMs",
            rf"stats: {name}-conv3x3u1, 2, 4, 6, 6, 3, 3, 8,  41472, {read}, {written}, \d+, \d+, {NUMBER}",
            rf"{verdict} Verifies OK on CPU reference \({NUMBER} < {tolerance}\)",
        ]
    assert re.fullmatch("\n".join(expected), "\n".join(out[1:])), out


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "prelufp16 -D 4x3x50 -P 3 -F 2 -V 1 -t 1 -w 1",
            "Wall-clock Time Backward PReLU Elapsed|GPU Kernel Time Backward PReLU Elapsed"
            "|Backward PReLU Input Gradient Verifies OK on CPU reference"
            "|Backward PReLU Weight Gradient Verifies OK on CPU reference",
        ),
        (
            "bnormbfp16 -n 4 -H 4 -W 4 -m 1 -s 1 -r 1 -t 1",
            "GPU Kernel Min Time Forward Batch Normalization Elapsed|Forward Batch Norm Verifies on CPU and GPU.",
        ),
        ("bnormfp16fp32 -n 4 -H 4 -W 4 -b 1 -s 1 -f 3", "Backwards Prop Batch Norm Verifies on CPU and GPU."),
        ("pool -W 2x3x6x6,NHWC", "Forward Pooling Verifies on CPU and GPU|Backward Pooling Verifies on CPU and GPU"),
        ("CBAInfer -n 2 -H 6 -W 6 -k 8", "Forward Activation Verifies on CPU and GPU"),
        ("convint8 -n 1 -c 8 -H 6 -W 6 -k 8 -F 1 -b 1", "Forward Convolution Verifies OK on CPU reference (0 <"),
        ("conv --help", "--conv_stride_d -#|convbfp16"),
    ],
)
def test_driver_commands(cli, line, expected):
    out = cli("driver", line).out
    assert [text for text in expected.split("|") if text not in out] == []


def test_a_long_sum_that_leaves_out_one_term_is_caught(cli, monkeypatch):
    execute = Executor.__call__

    def without_a_pixel(self, pack, *rest):
        x, *others = pack
        damaged = pack[x].copy()
        damaged[0, :, 0, 0] = 0
        execute(self, {x: damaged, **{tensor: pack[tensor] for tensor in others}}, *rest)

    line = "convfp16 -n 128 -c 2 -H 56 -W 56 -k 2 -y 1 -x 1 -F 4"
    cli("driver", line)
    monkeypatch.setattr(Executor, "__call__", without_a_pixel)
    assert "Backward Convolution Weights FAILED" in cli("driver", line, status=1).out


def test_a_sampled_check_says_so(cli, lines, monkeypatch):
    monkeypatch.setattr(running, "BUDGET", 1)
    line = f"{CONV} -F 1"
    assert "Comparing 3 of 8 channels with the CPU reference" in cli("driver", line).out
    assert "Comparing" not in cli("driver", line, "-V 2").out
    for option, sampled in (("", "3 of 8 channels"), ("--check-all", None)):
        assert cli("bench --json --seconds 0", option, lines(line)).json()["problems"][0]["sampled"] == sampled


def test_the_buffers_that_are_timed_hold_the_data(device):
    run = running.Run(problems(RELU, handle(device))[0].graph)
    pack = run._on_device()
    run._execute(pack)
    x, y = (buffer.host() for buffer in pack.values())
    assert x.any()
    np.testing.assert_array_equal(y, np.maximum(x, 0))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["", "fp16", "bfp16"])
@pytest.mark.parametrize(
    "line",
    [
        "conv -n 2 -c 4 -k 6 -g 2 -H 7 -W 5 -u 2 -m trans -Y 1 -b 1",
        "conv -_ 3 -n 2 -! 5 -H 6 -W 7 -I NDHWC -z same",
        *(f"bnorm -m {m} {way} -s {s} -r {s} -f 3" for m in "01" for way in ("-F 1", "-F 2", "-b 1") for s in "01"),
        *(f"prelu -F 0 -V 1 -P {count}" for count in (1, 4)),
        *(f"activ -n 4 -m {mode} -A 0.5" for mode in range(11)),
        *(f"pool -W 2x3x5x9x9 -p 1 -u 2 -m {mode}" for mode in ("max", "avg", "avg_in")),
        *(f"CBAInfer -n 2 -J {mode} -M {mode % 2}" for mode in range(7)),
    ],
)
def test_every_command_verifies_in_every_type(cli, line, dtype):
    assert "Verifies" in cli("driver", line.replace(" ", f"{dtype} ", 1)).out


@pytest.mark.slow
def test_every_public_line_verifies_at_a_small_batch(cli, test_data):
    results = cli("bench --json --seconds 0 --batch 2", test_data / "miopen_commands").json()["problems"]
    assert sum(result["count"] for result in results if result["verified"]) == 418


@pytest.mark.slow
def test_every_public_graph_verifies(cli, test_data):
    done = cli("bench --json --seconds 0", test_data / "hipdnn_graphs")
    assert [result["verified"] for result in done.json()["problems"]] == [True] * 14


def test_bench_adds_the_table_of_kernels(cli, lines):
    (conv,) = cli("bench --json --profile --seconds 0 --forward", lines(CONV)).json()["problems"]
    assert sum(row["flops"] for row in conv["profile"]) == 10 * conv["operations"]
    out = cli("bench --profile --seconds 0 --device sim:gfx942", lines(RELU)).out
    assert re.search(r"\n +kernel +calls .*\n +relu_kernel +1 ", out)

"""dnnjit.profile, against counts worked out from the mathematics."""

import json
import re
import threading

import numpy as np
import pytest

import dnnjit
from dnnjit import ops
from dnnjit.runtime.observation import LISTENERS
from tests.runtime.helpers import integers, nans, run_two_products, two_products, two_products_of
from tests.support import check, new_graph


def profiled(function, *arguments):
    with dnnjit.profile() as report:
        function(*arguments)
    return report.kernels


@pytest.mark.devices("cpu", "sim:gfx942")
def test_a_graph_that_ran_before_the_block_is_seen_only_inside_it(device):
    run_two_products(g := two_products(device))
    with dnnjit.profile() as report:
        for seed in range(3):
            run_two_products(g, seed)
    run_two_products(g)
    rows = report.kernels
    assert {row.name for row in rows} == {kernel.name for kernel in g.kernels}
    assert sum(row.calls for row in rows) == 3 * len(g.kernels)
    assert [row.flops for row in rows if row.name in ("matmul_kernel", "matmul_relu")] == [3 * 2 * 6 * 16 * 16] * 2
    assert [row.seconds for row in rows] == sorted((row.seconds for row in rows), reverse=True)
    assert rows[-1].seconds > 0 and not LISTENERS


def test_a_bound_graph_leaves_out_its_prepared_work():
    g, x, w, y = two_products(), integers(6, 16), integers(16, 16, seed=1), nans(6, 16)
    names = [row.name for row in profiled(g.bind({"w": w}), {"x": x, "y": y})]
    np.testing.assert_array_equal(y, two_products_of(x, w))
    assert sorted(names) == ["matmul_kernel", "matmul_relu"] and len(g.kernels) > 2


def test_flops_and_bytes_follow_run_time_sizes():
    function = dnnjit.jit(lambda x, b: x * x + b)
    function(integers(2, 8), integers(8))
    with dnnjit.profile() as report:
        for rows in (3, 50):
            function(integers(rows, 8), integers(8))
    (row,) = report.kernels
    assert (row.calls, row.flops, row.bytes) == (2, 2 * 53 * 8, 4 * (2 * 53 * 8 + 2 * 8))


def test_a_slice_counts_only_what_it_reads():
    (row,) = profiled(dnnjit.jit(lambda x: x[2:5].sum(1)), integers(100, 8))
    assert (row.flops, row.bytes) == (3 * 8, 4 * (3 * 8 + 3))


def test_attention_counts_its_two_products():
    rows = profiled(ops.attention, integers(1, 2, 5, 8), integers(1, 2, 7, 8), integers(1, 2, 7, 4))
    assert max(row.flops for row in rows) == 2 * 2 * 5 * 7 * (8 + 4)


def test_a_plan_of_the_first_format_has_bytes_but_no_flops():
    g = new_graph("cpu")
    g.relu(g.tensor([7, 3])).set_output(True)
    plan = g._plan()
    plan.steps[:] = [step._replace(work=None) for step in plan.steps]
    assert [(row.flops, row.bytes) for row in profiled(check, g)] == [(0, 2 * 4 * 21)]


def test_the_table_has_rates_beside_measured_peaks_whose_own_launches_it_leaves_out():
    with dnnjit.profile() as report:
        assert "No dnnjit kernel" in str(report)
        run_two_products(g := two_products())
        heading, *lines, summary = str(report).splitlines()
    assert re.match(r"kernel +calls +ms +time +GFLOP/s +peak +GB/s +peak +of peak", heading) and "measured" in summary
    assert [line.split()[0] for line in lines] == [row.name for row in report.kernels]
    assert sum(row.calls for row in report.kernels) == len(g.kernels)
    product = next(row for row in report.kernels if row.name == "matmul_relu")
    rate, peak = (float(x.replace(",", "")) for x in lines[report.kernels.index(product)].split()[4:6])
    assert rate == pytest.approx(product.flops / product.seconds / 1e9, abs=0.06) and peak > rate


def test_nested_blocks_threads_and_the_trace(tmp_path):
    g = two_products()
    with pytest.raises(ZeroDivisionError), dnnjit.profile() as outer:
        run_two_products(g)
        with dnnjit.profile() as inner:
            (thread := threading.Thread(target=run_two_products, args=(g,))).start()
            thread.join()
        raise ZeroDivisionError
    assert [sum(row.calls for row in report.kernels) / len(g.kernels) for report in (outer, inner)] == [2, 1]
    outer.save(path := tmp_path / "trace.json")
    spans = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    assert [span["name"] for span in spans] == [kernel.name for kernel in g.kernels] * 2
    assert len({span["tid"] for span in spans}) == 2 and not LISTENERS
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in zip(spans, spans[1:]))  # noqa: RUF007
    assert sum(span["dur"] for span in spans) == pytest.approx(1e6 * sum(row.seconds for row in outer.kernels))


def test_a_compiled_models_forward_and_backward_passes():
    torch = pytest.importorskip("torch", reason="the torch.compile backend needs PyTorch")
    fast = torch.compile(lambda x, w: x @ w, backend="dnnjit")
    x, w = torch.ones(6, 16, requires_grad=True), torch.ones(16, 16, requires_grad=True)
    rows = profiled(lambda: fast(x, w).backward(torch.ones(6, 16)))
    assert sum(row.flops for row in rows) == 3 * 2 * 6 * 16 * 16


@pytest.mark.slow
def test_a_compiled_embedding_counts_its_rows_at_every_length():
    torch = pytest.importorskip("torch", reason="the torch.compile backend needs PyTorch")
    fast = torch.compile(embedding := torch.nn.Embedding(1000, 16), backend="dnnjit").requires_grad_(False)
    for length in (3, 5, 40, 7):
        (row,) = profiled(fast, torch.arange(length))
        assert row.bytes == length * (8 + 2 * 4 * embedding.embedding_dim)

"""Handles, the steps of a build, looking inside, and saving."""

import numpy as np
import pytest

import dnnjit
from tests.runtime.helpers import (
    DIMS,
    add_relu,
    compiles,
    in_new_process,
    integers,
    nans,
    new_graph,
    run_add_relu,
    run_two_products,
    two_products,
)


def test_every_step_in_order(device):
    handle = dnnjit.create_handle(device)
    g = two_products()
    g.validate()
    g.build_operation_graph(handle)
    g.create_execution_plans([dnnjit.heur_mode.A, dnnjit.heur_mode.FALLBACK])
    g.check_support()
    g.build_plans(dnnjit.build_plan_policy.HEURISTICS_CHOICE)
    before = compiles()
    run_two_products(g)
    assert compiles() == before and handle.device.name in g.explain()


@pytest.mark.parametrize("step", ["build_plans", "check_support", "get_workspace_size", "build", "explain", "key"])
def test_a_step_runs_the_earlier_ones(step):
    g = add_relu()
    getattr(g, step)()
    run_add_relu(g)
    g.find_tensor("b").set_dim([3])
    with pytest.raises(dnnjit.GraphError):
        getattr(g, step)()


def test_planning_compiles_nothing():
    before = compiles()
    g = two_products(rows=77)
    g.check_support()
    assert g.get_workspace_size() > 0 and g.explain() and g.get_execution_plan_count() and compiles() == before


def test_a_change_after_building_is_not_ignored():
    run_add_relu(g := add_relu())
    g.find_tensor("sum").set_output(True)
    a, y, total = integers(*DIMS), nans(*DIMS), nans(*DIMS)
    with pytest.raises(dnnjit.GraphError, match="lacks tensor 'sum'"):
        g.execute({"a": a, "b": a, "y": y})
    g.execute({"a": a, "b": a, "y": y, "sum": total})
    np.testing.assert_array_equal(total, 2 * a)


def test_renaming_after_building_changes_keys_but_not_code():
    run_add_relu(g := add_relu())
    key, before, a, y = g.key(), dnnjit.cache_info(), integers(*DIMS), nans(*DIMS)
    g.find_tensor("y").set_name("result").set_uid(99)
    with pytest.raises(dnnjit.GraphError, match="the name 'y'"):
        g.execute({"a": a, "b": a, "y": y})
    g.execute({"a": a, "b": a, 99: y})
    np.testing.assert_array_equal(y, np.maximum(2 * a, 0))
    assert g.key() == key and dnnjit.cache_info() == before


def test_the_default_device(monkeypatch):
    monkeypatch.setenv("DNNJIT_DEVICE", "sim:gfx90a")
    assert dnnjit.create_handle().device.name == "sim:gfx90a"
    monkeypatch.setenv("DNNJIT_DEVICE", "hip:999")
    with pytest.raises(dnnjit.DeviceError):
        dnnjit.create_handle()


@pytest.mark.parametrize("name", ["", "gpu", "cpu:1", "hip:x", "hip:-1", "cuda:999", 0, "sim:gfx1", "gfx1", "sim:"])
def test_a_device_that_is_not_there_is_an_error(name):
    with pytest.raises((dnnjit.DeviceError, dnnjit.NotSupportedError)):
        dnnjit.create_handle(name)


def test_streams_and_destroyed_handles():
    handle = dnnjit.create_handle("cpu")
    assert dnnjit.get_stream(handle) == 0
    dnnjit.set_stream(handle, 12)
    assert dnnjit.get_stream(handle) == 12
    for bad in ("fast", -1):
        with pytest.raises(dnnjit.GraphError, match="stream"):
            dnnjit.set_stream(handle, bad)
    run_add_relu(g := add_relu(handle))
    dnnjit.destroy_handle(handle)
    for use in (lambda: run_add_relu(g), lambda: dnnjit.get_stream(handle), add_relu(handle).build):
        with pytest.raises(dnnjit.DeviceError, match="destroyed"):
            use()
    with pytest.raises(dnnjit.GraphError, match="not a handle"):
        dnnjit.Graph(handle="cpu")


def test_a_handle_of_another_device_is_refused():
    with pytest.raises(dnnjit.DeviceError, match="built for cpu, but the handle is for sim:gfx942"):
        add_relu().execute({}, handle=dnnjit.create_handle("sim:gfx942"))


def test_a_bare_architecture_builds_but_does_not_run():
    g = add_relu("sm_90")
    g.build()
    assert g.kernels[0].binary.startswith(b"\x7fELF")
    for use in (lambda: run_add_relu(g), lambda: g.bind({}), g.autotune):
        with pytest.raises(dnnjit.DeviceError, match="sm_90 can be built for"):
            use()


def test_kernels_and_explain_tell_of_the_same_launches(device):
    g = two_products(device)
    text, kernels = g.explain(), g.kernels
    assert [k.nodes for k in kernels if k.purpose == "main"][-2:] == [("matmul_1", "relu_fwd_2"), ("matmul_3",)]
    assert "matmul_1, relu_fwd_2" in text and "split because a matrix product starts a kernel" in text
    for kernel in kernels:
        assert kernel.name in kernel.source and kernel.name in text and kernel.binary and min(kernel.grid) > 0
    arguments = [argument for kernel in kernels for argument in kernel.arguments]
    assert {(x.tensor, x.is_written) for x in arguments if x.kind == "tensor"} == {
        ("x", False),
        ("w", False),
        ("y", True),
    }
    assert max(x.offset + x.nbytes for x in arguments if x.kind == "workspace") <= g.get_workspace_size()


def test_temporaries_share_the_workspace_and_equal_layers_their_code():
    def layers(count):
        g = new_graph()
        x, w = g.tensor([6, 16]), g.tensor([16, 16])
        for _ in range(count):
            x = g.matmul(x, w)
        x.set_output(True)
        return g

    few, many = layers(6), layers(40)
    assert many.get_workspace_size() == few.get_workspace_size()
    assert len({kernel.source for kernel in many.kernels}) == len({kernel.source for kernel in few.kernels})


def test_a_serialized_graph_needs_no_compiler_and_no_cache(tmp_path):
    (path := tmp_path / "graph").write_bytes(two_products().serialize())
    script = f"""
        g = dnnjit.Graph()
        g.deserialize(dnnjit.create_handle("cpu"), Path({str(path)!r}).read_bytes())
        run_two_products(g)
        print(compiles(), "diskcache" in sys.modules)
    """
    assert in_new_process(script, CXX="absent", DNNJIT_CACHE_DIR=path) == "0 False"


def test_serializing_keeps_the_selected_plan_and_dynamic_shapes():
    g = two_products("sim:gfx942", is_dynamic_shape_enabled=True)
    g.create_execution_plan(1)
    copy = new_graph("sim:gfx942")
    copy.deserialize(g.serialize())
    assert copy.key() == g.key() and copy.kernels == g.kernels and copy.to_json() == g.to_json()
    run_two_products(copy)


def test_a_graph_serialized_for_another_device_is_compiled_afresh():
    g = dnnjit.Graph()
    g.deserialize(dnnjit.create_handle("cpu"), add_relu("sim:gfx942").serialize())
    run_add_relu(g)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[:-30],
        lambda data: b"",
        lambda data: "text",
        lambda data: data.replace(b"bundle 1", b"bundle 2"),
    ],
)
def test_bad_serialized_data_changes_nothing(spoil):
    g = add_relu()
    with pytest.raises(dnnjit.GraphError):
        g.deserialize(spoil(two_products().serialize()))
    run_add_relu(g)


def test_importing_loads_no_slow_package():
    slow = (
        "jinja2 diskcache sqlite3 filelock ml_dtypes torch hip cuda typer rich dnnjit.compiler.fusion dnnjit.reference"
    )
    assert in_new_process(f"print([name for name in {slow.split()} if name in sys.modules])") == "[]"

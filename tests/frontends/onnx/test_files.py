"""What is wrong with a model is said when it is opened."""

import os
import shutil

import numpy as np
import onnx
import pytest

from dnnjit import GraphError, NotSupportedError
from dnnjit.onnx import backend
from tests.frontends.onnx.support import assert_close, encoder, floats, model, opened, peer, tokens


@pytest.fixture
def path(tmp_path):
    """Of a model whose weights are in a file beside it."""
    (tmp_path / "folder").mkdir()
    onnx.save(encoder(), path := tmp_path / "folder" / "model.onnx", save_as_external_data=True, location="weights")
    return path


def _point_at(path, **fields):
    made = onnx.load(path, load_external_data=False)
    for entry in made.graph.initializer[0].external_data:
        entry.value = fields.get(entry.key, entry.value)
    path.write_bytes(made.SerializeToString())


def _is_right(path):
    assert_close(opened(path).run(None, tokens(2, 5)), peer(encoder()).run(None, tokens(2, 5)))


def test_weights_may_be_in_another_file(path):
    assert path.stat().st_size < 1000
    _is_right(path)


def test_both_files_may_be_links_into_one_folder_as_in_a_hubs_cache(path, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights"):
        (tmp_path / "snapshot" / name).symlink_to(path.with_name(name))
    _is_right(tmp_path / "snapshot" / "model.onnx")


def test_all_that_is_lacking_is_listed_at_once():
    made = model(
        """(float[2, 2] x, bool c, string[1] s) => (float y, float[2, 2] z, float[2, 2] w, float[2, 2] u) {
            y = If(c) <then_branch = yes () => (float a) { a = Det(x) },
                       else_branch = no () => (float b) { b = Det(x) }>
            z = my.domain.Frobnicate(x)
            w = Relu<sharpness = 2>(x)
            u = Gelu<approximate = "roughly">(x)
        }"""
    )
    listed = (
        "Det, Gelu with approximate=roughly, Relu with the attribute sharpness, my.domain.Frobnicate, the type string"
    )
    with pytest.raises(NotSupportedError, match=f"lacks: {listed}$"):
        opened(made)
    assert not backend.is_compatible(made) and backend.is_compatible(encoder())


def test_an_opset_of_the_future_is_refused():
    with pytest.raises(NotSupportedError, match="Relu of opset 999"):
        opened(model("(float[2] x) => (float[2] y) { y = Relu(x) }", opset=999))


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    data = encoder().SerializeToString()
    last_opset = len(onnx.ModelProto(opset_import=encoder().opset_import[1:]).SerializeToString())
    for length in {*range(0, len(data), 37), *range(len(data) - 60, len(data))} - {len(data) - last_opset}:
        (tmp_path / "cut.onnx").write_bytes(data[:length])
        with pytest.raises(GraphError, match=r"cut\.onnx is truncated"):
            opened(tmp_path / "cut.onnx")


def test_a_damaged_byte_never_gives_a_foreign_exception():
    data = model(
        "(float[n, 3] x) => (float[n] y) { t = Add(x, b) y = ReduceSum<keepdims = 0>(t, axes) }",
        b=floats(3),
        axes=np.array([1]),
    ).SerializeToString()
    refused = 0
    for at in range(len(data)):
        for byte in (0, 0xFF, data[at] ^ 2, data[at] ^ 8):
            try:
                opened(data[:at] + bytes([byte]) + data[at + 1 :])
            except (GraphError, NotSupportedError):
                refused += 1
    assert refused > len(data)


def test_what_is_no_model(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for given, cause in [
        (tmp_path / "absent.onnx", r"absent\.onnx cannot be read: No such file"),
        (tmp_path, "is not a file"),
        (tmp_path / "pipe", "is not a file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is not an ONNX file"),
        (3, "a path or bytes, not a int"),
    ]:
        with pytest.raises(GraphError, match=cause):
            opened(given)


def test_a_missing_or_short_weights_file_is_named(path):
    with pytest.raises(GraphError, match="given as bytes: give its path"):
        opened(path.read_bytes())
    os.truncate(path.with_name("weights"), 100)
    with pytest.raises(GraphError, match="'weights' of the tensor 'table' is truncated: it has 100 bytes"):
        opened(path)
    path.with_name("weights").unlink()
    with pytest.raises(GraphError, match="'weights' of the tensor 'table' cannot be read: No such file"):
        opened(path)


@pytest.mark.parametrize("location", ["../outside", "inner/../../outside", "{}/outside", "link", "up/outside"])
def test_weights_may_not_leave_the_models_folder(location, path, tmp_path):
    shutil.copy(path.with_name("weights"), tmp_path / "outside")
    path.with_name("link").symlink_to(tmp_path / "outside")
    path.with_name("up").symlink_to(tmp_path)
    _point_at(path, location=location.format(tmp_path))
    with pytest.raises(GraphError, match="is outside the model's folder"):
        opened(path)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"location": ""}, "is no path"),
        ({"offset": "many"}, "no number"),
        ({"offset": "-4"}, "is truncated"),
        ({"length": "8"}, r"'table' is not the float32 \[100, 16\] that it says"),
    ],
)
def test_a_bad_place_in_the_weights_file(fields, cause, path):
    _point_at(path, **fields)
    with pytest.raises(GraphError, match=cause):
        opened(path)


def test_a_file_that_changes_under_a_session_is_noticed(path):
    session = opened(path)
    os.truncate(path.with_name("weights"), 0)
    with pytest.raises(GraphError, match="has been written to since the session was opened"):
        session.run(None, tokens(2, 5))


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [("y = Add(x, ghost)", "gives the value 'ghost'"), ("[knot] y = Add(x, y)", "'knot' depends on its own result")],
)
def test_a_graph_that_does_not_hang_together(nodes, cause):
    with pytest.raises(GraphError, match=cause):
        opened(model(f"(float[2] x) => (float[2] y) {{ {nodes} }}"))


def test_names_reach_neither_source_nor_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("DNNJIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("DNNJIT_LOG_GRAPH_DIR", str(tmp_path / "graphs"))
    made = model("(float[n, 300] x) => (float[n, 300] y) { y = Add(x, b) }", b=floats(300))
    graph, odd = made.graph, '../MARKER*/\n#error "{{ 7 }}" '
    for named in (graph, *graph.input, *graph.output, *graph.initializer, *graph.node):
        named.name = odd + named.name
    graph.node[0].input[:], graph.node[0].output[:] = [odd + "x", odd + "b"], [odd + "y"]
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = odd
    (y,) = opened(made).run([odd + "y"], {odd + "x": floats(2, 300)})
    np.testing.assert_array_equal(y, floats(2, 300) + floats(300))
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.suffix for path in written} >= {".db", ".json"}
    assert not [path for path in written if b"MARKER" in bytes(path) + path.read_bytes()]

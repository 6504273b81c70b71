"""The way to production: record graphs, warm a bundle, and run without a compiler."""

import json
import os

import pytest

import dnnjit
from dnnjit import cache
from dnnjit.backends.cpu.targets import host_targets
from tests.cache.test_faults import UNPRIVILEGED
from tests.runtime.helpers import add_relu, compiles, in_new_process, run_add_relu, run_two_products, two_products


@pytest.fixture
def use(monkeypatch, tmp_path):
    """Writes bundles, and moves to an empty cache with them."""

    def write(*contents):
        paths = [tmp_path / f"{at}.bundle" for at in range(len(contents))]
        for path, entries in zip(paths, contents):
            path.write_bytes(entries if isinstance(entries, bytes) else cache.pack_bundle(entries))
        monkeypatch.setenv("DNNJIT_BUNDLE", os.pathsep.join(map(str, paths)))
        monkeypatch.setenv("DNNJIT_CACHE_DIR", str(tmp_path / "empty"))

    return write


def test_from_a_recorded_run_to_a_machine_with_no_compiler_and_a_read_only_home(monkeypatch, tmp_path):
    with monkeypatch.context() as recording:
        recording.setenv("DNNJIT_LOG_GRAPH_DIR", str(graphs := tmp_path / "graphs"))
        for g in (add_relu(), add_relu(), *(two_products(rows=n, is_dynamic_shape_enabled=True) for n in (6, 9))):
            g.build()
    assert len(list(graphs.iterdir())) == 2
    entries = {}
    for path in graphs.iterdir():
        entries |= dnnjit.Graph.from_json(path.read_text(), dnnjit.create_handle("cpu"))._warm()
    cache.write_bundle(bundle := tmp_path / "model.bundle", entries)

    (home := tmp_path / "home").mkdir(0o555)
    script = f"""
        {UNPRIVILEGED}
        dnnjit.cache.fingerprint = lambda: "a later release"
        run_add_relu(add_relu())
        run_two_products(two_products(rows=31, is_dynamic_shape_enabled=True))
        try:
            add_relu(dims=(5, 5)).build()
        except dnnjit.CompileError as error:
            print(error)
    """
    bare = {
        "PATH": home,
        "CXX": "",
        "HOME": home,
        "XDG_CACHE_HOME": "",
        "DNNJIT_CACHE_DIR": "",
        "DNNJIT_NUM_THREADS": 3,
    }
    # The one warning, of the cache, comes with the graph that the bundle lacks.
    said = in_new_process(script, warnings=1, DNNJIT_BUNDLE=bundle, DNNJIT_NO_COMPILE=1, **bare)
    assert f"is not in the bundle {bundle}" in said and not list(home.iterdir())


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_several_bundles_serve_without_touching_the_store(device, use, monkeypatch, tmp_path):
    add_relu(device).build()
    use(add_relu(device)._warm(), two_products(device)._warm())
    monkeypatch.setenv("DNNJIT_NO_COMPILE", "1")
    run_add_relu(add_relu(device))
    run_two_products(two_products(device))
    assert not (tmp_path / "empty").exists()


def test_a_bundle_for_an_older_processor_serves(use, monkeypatch):
    if len(host_targets()) == 1:
        pytest.skip("this processor has only the baseline instruction set")
    with monkeypatch.context() as older:
        older.setenv("DNNJIT_CPU_ISA", "baseline")
        entries = add_relu()._warm()
    use(entries)
    before = compiles()
    run_add_relu(add_relu())
    assert compiles() == before


def test_a_bundle_for_another_device_does_not_serve(use):
    use(add_relu("sim:gfx942")._warm())
    before = compiles()
    run_add_relu(add_relu())
    assert compiles() > before


def changed(entries, kind, change):
    return {key: change(value) if key.startswith(kind) else value for key, value in entries.items()}


def flipped(entries):
    data = bytearray(cache.pack_bundle(entries))
    data[300] ^= 1  # within the first entry, which is code
    return bytes(data)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda entries: b"", "cut short"),
        (lambda entries: cache.pack_bundle(entries)[:-100], "cut short"),
        (lambda entries: cache.pack_bundle(entries).replace(b"bundle 1", b"bundle 9"), "has the format"),
        (flipped, "damaged entry"),
        (lambda entries: changed(entries, "code", lambda code: b"for a later driver"), "does not load here"),
        (lambda entries: changed(entries, "plan", lambda plan: json.dumps([99]).encode()), "plans in a format"),
    ],
)
def test_an_unusable_bundle_warns_once(use, spoil, message):
    use(spoil(add_relu()._warm()))
    with pytest.warns(RuntimeWarning, match=message) as caught:
        run_add_relu(add_relu())
        run_add_relu(add_relu())
    assert len(caught) == 1


def test_a_missing_bundle_warns_once(monkeypatch, tmp_path):
    monkeypatch.setenv("DNNJIT_BUNDLE", str(tmp_path / "absent"))
    with pytest.warns(RuntimeWarning, match="there is no file") as caught:
        run_add_relu(add_relu())
        run_add_relu(add_relu())
    assert len(caught) == 1


def test_writing_is_repeatable_and_a_failure_leaves_nothing(tmp_path):
    assert cache.pack_bundle({"a": b"1", "b": b"2"}) == cache.pack_bundle({"b": b"2", "a": b"1"})
    (taken := tmp_path / "folder").mkdir()
    with pytest.raises(dnnjit.Error, match="cannot be written"):
        cache.write_bundle(taken, {"a": b"1"})
    assert list(tmp_path.iterdir()) == [taken]


def test_a_graph_log_that_cannot_be_written_fails_nothing(monkeypatch, tmp_path):
    (taken := tmp_path / "file").touch()
    monkeypatch.setenv("DNNJIT_LOG_GRAPH_DIR", str(taken))
    with pytest.warns(RuntimeWarning, match="DNNJIT_LOG_GRAPH_DIR"):
        run_add_relu(add_relu())

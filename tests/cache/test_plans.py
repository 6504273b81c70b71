"""Plans in the store: a second process, stale entries, dynamic shapes, and long runs."""

import logging
import shutil
import sys

import pytest

import dnnjit
from dnnjit import _settings, cache, data_type
from dnnjit.backends.cpu.targets import host_targets
from dnnjit.cache import lookup
from dnnjit.toolchain.cxx import find_compiler
from tests.runtime.helpers import add_relu, compiles, finish, in_new_process, new_graph, run_add_relu, start
from tests.support import check, tensor
from tests.sweeps import slow


def audio_block(device, length):
    g = new_graph(device, is_dynamic_shape_enabled=True)
    x = g.conv_fprop(tensor(g, [2, 8, length]), tensor(g, [8, 8, 3]), padding=1)
    scale, bias = tensor(g, [1, 8, 1]), tensor(g, [1, 8, 1])
    g.relu(g.instancenorm(dnnjit.norm_forward_phase.INFERENCE, x, scale, bias, 1e-5)[0]).set_output(True)
    return g


def image_block(device, side, is_dynamic=True):
    g = new_graph(device, is_dynamic_shape_enabled=is_dynamic)
    x = g.conv_fprop(tensor(g, [2 + side % 3, 8, side, side + 3], "last"), tensor(g, [16, 8, 3, 3], "last"), padding=1)
    g.relu(g.bias(x, tensor(g, [1, 16, 1, 1]))).set_output(True)
    return g


@pytest.mark.devices("cpu")
def test_a_second_process_compiles_nothing_and_gives_the_same_bits(cold, device):
    script = f"""
        import hashlib
        from dnnjit.graph.verification import Trial
        g = new_graph({device!r})
        y = g.tanh(g.conv_fprop(g.tensor([2, 8, 6, 6]), g.tensor([8, 8, 3, 3]))).set_output(True)
        g.execute((trial := Trial(g)).pack)
        assert trial.check()
        loaded = [name for name in ("jinja2", "dnnjit.compiler.fusion") if name in sys.modules]
        print(hashlib.sha256(trial.outputs[y].tobytes()).hexdigest(), *dnnjit.cache_info()[1:], *loaded)
    """
    first, second = (in_new_process(script, PYTHONHASHSEED=seed).split() for seed in (1, 2))
    assert second == [first[0], "0", "0"] and int(first[2]) > 0


@pytest.mark.parametrize("processes", [2, slow(8)])
def test_processes_and_threads_race_to_build_a_graph(cold, processes):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        list(ThreadPoolExecutor(8).map(lambda _: run_add_relu(add_relu()), range(8)))
        print(compiles())
    """
    assert (
        sum(int(finish(process)) for process in [start(script) for _ in range(processes)]) == 2
    )  # with the thread pool


def test_names_and_uids_are_no_part_of_the_key(cold):
    add_relu().build()
    (g := add_relu(name="other")).find_tensor("a").set_name("renamed").set_uid(77)
    before = dnnjit.cache_info()
    g.build()
    assert dnnjit.cache_info() == before._replace(hits=before.hits + 2)


@pytest.fixture
def misses(cold, caplog):
    """Builds a graph once. Calling it builds it again, and gives the reasons for the misses."""
    add_relu().build()
    caplog.set_level(logging.INFO, "dnnjit")

    def again():
        caplog.clear()
        run_add_relu(add_relu())
        return [message.rpartition("differs in ")[2] for message in caplog.messages if message.startswith("miss")]

    assert again() == []
    return again


def test_a_changed_template_is_a_miss(misses, monkeypatch, tmp_path):
    copy = shutil.copytree(_settings.template_folder(), tmp_path / "templates")
    monkeypatch.setattr(_settings, "template_folder", lambda: copy)
    monkeypatch.setattr(cache, "fingerprint", lookup.fingerprint.__wrapped__)
    before = cache.fingerprint()
    for path in (path for folder in ("cpu", "hip", "sim") for path in (copy / folder).iterdir()):
        path.write_text(path.read_text() + "\n")
        assert before != (before := cache.fingerprint())
    assert misses() == ["dnnjit's code or templates"]


def test_a_changed_compiler_is_a_miss(misses, monkeypatch, tmp_path):
    real, wrapper = find_compiler()[0], tmp_path / "wrapper"
    monkeypatch.setenv("CXX", str(wrapper))
    for options in ("", "-g0"):  # the same name and version both times
        wrapper.write_text(f'#!/bin/sh\nexec {real} {options} "$@"\n')
        wrapper.chmod(0o755)
        assert misses() == ["the compiler"]


def test_a_changed_processor_is_a_miss(misses, monkeypatch):
    if len(host_targets()) == 1:
        pytest.skip("this processor has only the baseline instruction set")
    monkeypatch.setenv("DNNJIT_CPU_ISA", "baseline")
    before = compiles()
    assert misses()[0] == "the target" and compiles() == before + 1


@pytest.mark.devices("sim:gfx942", "cpu", in_turn=True)
@pytest.mark.parametrize(
    ("block", "sizes"),
    [
        (audio_block, range(5, 20_005, 700)),
        (image_block, range(4, 154, 7)),
        slow(audio_block, range(5, 20_005, 100)),
        slow(image_block, range(4, 154, 3)),
    ],
)
def test_after_warming_no_size_compiles(monkeypatch, device, block, sizes):
    block(device, 20)._warm()
    block(device, 20).build()  # the simulator has a library of its own
    monkeypatch.setenv("DNNJIT_NO_COMPILE", "1")
    before, variants = dnnjit.cache_info(), set()
    for size in (*sizes, 16, 2**14 // (64 if block is image_block else 1)):
        variants.add(tuple(kernel.source for kernel in block(device, size).kernels))
    assert dnnjit.cache_info().misses == before.misses and len(variants) <= 4
    for size in (2, 7, 16, 33):
        check(block(device, size))


def test_a_static_graph_is_not_served_for_another_size():
    assert image_block("cpu", 6, is_dynamic=False).explain() != image_block("cpu", 60, is_dynamic=False).explain()
    check(image_block("cpu", 6, is_dynamic=False))


def python_calls(work):
    """A measure of work that does not depend on the machine's load."""
    count = 0

    def tally(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def long_graph(nodes):
    g = new_graph().set_io_data_type(data_type.FLOAT)
    x = first = g.tensor([4, 16])
    for at in range(nodes):
        x = g.sub(first, x) if at % 2 else g.abs(x)
    x.set_output(True)
    return g


@pytest.mark.slow
def test_building_takes_work_in_proportion_to_the_nodes(cold):
    long_graph(5).explain()  # imports are no part of it
    few, many = (python_calls(lambda nodes=nodes: long_graph(nodes).check_support()) for nodes in (500, 5000))
    assert many < 12 * few
    check(long_graph(5000), integers=True)


@pytest.mark.parametrize("builds", [300, slow(10_000)])
def test_many_builds_and_executes_leave_nothing_behind(builds):
    script = f"""
        def work(count):
            for at in range(count):
                run_add_relu(add_relu(dims=(2 + at % 90, 8), is_dynamic_shape_enabled=True))
                if at % 10 == 0:
                    run_two_products(two_products())
        work(200)
        before, blocks = resources(), sys.getallocatedblocks()
        work({builds})
        assert resources() == before
        assert sys.getallocatedblocks() - blocks < 400, sys.getallocatedblocks() - blocks
    """
    in_new_process(script)

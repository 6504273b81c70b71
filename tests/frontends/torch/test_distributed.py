"""Two processes share a model and a cache. They meet through a file, and talk over the loopback interface."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dnnjit.cache.store import Store

torch = pytest.importorskip("torch", reason="the torch.compile backend needs PyTorch")


def run_ranks(folder, *names, **variables):
    """Gives each one's counts of the cache."""
    command = [sys.executable, Path(__file__).with_name("ranks.py"), folder]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "DNNJIT_NUM_THREADS": "1", **variables}
    logs, ranks, deadline = [folder / f"{rank}.log" for rank in range(2)], [], time.monotonic() + 900
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                ranks.append(subprocess.Popen([*command, str(rank), *names], env=environment, stdout=file, stderr=file))
        # When one fails, the other would wait for it.
        while None in (codes := [x.poll() for x in ranks]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    assert codes == [0, 0], "\n".join(log.read_text()[-6000:] for log in logs)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp", "tensor_parallel"])
def test_a_llama_has_one_processs_results_and_each_kernel_is_compiled_once(name, tmp_path):
    pytest.importorskip("transformers", reason="the model comes from transformers")
    counts = run_ranks(tmp_path, name, DNNJIT_CACHE_DIR=str(tmp_path / "cache"))
    kernels = len(list(Store(tmp_path / "cache", 2**40).keys("kernel/")))
    assert sum(each["compiles"] for each in counts) == kernels
    assert sum(each["hits"] + each["misses"] for each in counts) >= 2 * kernels > 0


@pytest.mark.slow
def test_a_llama_compiled_by_layer_and_under_the_first_fsdp(tmp_path):
    pytest.importorskip("transformers", reason="the model comes from transformers")
    run_ranks(tmp_path, "fsdp_by_layer", "first_fsdp")


@pytest.mark.slow
def test_nothing_is_read_early_or_stale(tmp_path):
    changes = ("changed_shards", "changed_shards_of_first_fsdp", "changed_dtensors")
    run_ranks(tmp_path, *changes, "sequence_parallel", "plain_collectives")


def test_a_collective_is_no_fallback(tmp_path, monkeypatch):
    """In a group of one."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/rendezvous", rank=0, world_size=1)

    def function(x):
        torch.distributed.all_reduce(y := x * 2 + 1)
        return y * 2 + 1

    try:
        fast = torch.compile(function, backend="dnnjit", fullgraph=True, options={"fallback": False})
        assert fast(torch.arange(4.0)).tolist() == [3, 7, 11, 15]
    finally:
        torch.distributed.destroy_process_group()


def test_a_kernel_reads_a_tensor_before_its_storage_is_freed():
    def function(x):
        y = x * 2 + 1
        x.untyped_storage().resize_(0)
        return y

    x = torch.arange(4.0)
    assert torch.compile(function, backend="dnnjit", options={"fallback": False})(x).tolist() == [1, 3, 5, 7]
    assert x.untyped_storage().size() == 0

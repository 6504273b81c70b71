"""A rehearsal of `python -m benchmarks.gpu`. No time is asserted."""

import json

import pytest

from benchmarks import gpu
from benchmarks.row_cases import OPERATIONS
from dnnjit.selftest import families

torch = pytest.importorskip("torch", reason="the benchmark's peer is PyTorch")


@pytest.fixture(autouse=True)
def restore_torch():
    with torch.enable_grad(), torch.backends.cudnn.flags(enabled=True):
        yield


def rehearse(folder, *options):
    status = gpu.main(["--device", "cpu", "--small", "--out", str(folder), *options])
    return status, json.loads((folder / "gpu.json").read_text()), (folder / "gpu.md").read_text()


def only(monkeypatch, name):
    """Leaves out the self-test, and all problems but one of this set."""
    from benchmarks import gpu_problems

    problem = next(each for each in gpu_problems.problems(torch.float32, True) if each.set == name)
    monkeypatch.setattr(gpu, "check_names", list)
    monkeypatch.setattr(gpu_problems, "problems", lambda *_: [problem])
    return problem


def test_a_right_result_is_timed(tmp_path, monkeypatch):
    problem = only(monkeypatch, "batchnorm+ReLU")
    status, data, table = rehearse(tmp_path)
    assert (status, list(data["summary"])) == (0, [problem.set]) and f"| {problem.name} |" in table


@pytest.mark.slow
def test_a_rehearsal_verifies_and_times_every_set(tmp_path):
    status, data, table = rehearse(tmp_path)
    assert status == 0, table
    assert len(data["checks"]) == len(families()["maps"]) and not data["not_reached"]
    assert set(data["summary"]) == {
        "attention",
        "attention backward",
        "ResNet-50",
        "rows",
        "batchnorm+ReLU",
        "awkward",
        "data gradient",
        "weight gradient",
    }
    assert all(f"| {result['name']} |" in table for result in data["timings"])


def test_a_wrong_result_is_reported_and_not_timed(tmp_path, monkeypatch):
    problem = only(monkeypatch, "batchnorm+ReLU")
    monkeypatch.setattr(type(problem), "graph", lambda self, g, x, *_: g.relu(x))
    status, data, table = rehearse(tmp_path)
    assert (status, data["summary"]) == (1, {})
    assert "elements differ" in table


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention", "attention backward"])
def test_attention_with_a_slightly_wrong_scale_is_reported(name, tmp_path, monkeypatch):
    problem = only(monkeypatch, name)
    right = type(problem).graph
    monkeypatch.setattr(type(problem), "graph", lambda self, g, q, *rest: right(self, g, g.mul(q, 1.1), *rest))
    status, _, table = rehearse(tmp_path)
    assert status == 1 and "elements differ" in table


def test_a_wrong_row_operation_is_reported(tmp_path, monkeypatch):
    problem = only(monkeypatch, "rows")
    monkeypatch.setattr(type(problem), "graph", lambda self, g: OPERATIONS["log-softmax"].fill(g, *self.shape))
    status, _, table = rehearse(tmp_path)
    assert status == 1 and "elements differ" in table


def test_what_time_leaves_undone_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "check_names", list)
    _, data, table = rehearse(tmp_path, "--minutes", "0")
    assert not data["timings"]
    assert "video 3-D" in table.partition("Not reached")[2]


def test_a_host_is_not_timed_as_a_gpu(capsys):
    with pytest.raises(SystemExit):
        gpu.main(["--device", "cpu"])
    assert "not a GPU" in capsys.readouterr().err

"""What every command that takes files has in common."""

import json
import subprocess
from pathlib import Path

import pytest

from dnnjit.cli.inputs import Inputs
from dnnjit.frontends.miopen.layers import Changes
from dnnjit.interop.miopen import problems
from tests.cli.commands import CONV, MATRIX, RELU, start


def read(*paths, forward=False):
    return Inputs(paths, Changes(), forward, None)


def keys(inputs):
    return [job.graph.key() for job in inputs.jobs]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_raw_log_gives_the_problems_of_a_clean_file(lines, tmp_path, capsys, encoding, newline):
    prefix = "MIOpen(HIP): Command [LogCmd] ./bin/MIOpenDriver"
    step = [f"{prefix} {CONV} -t 1", "époque 1: 50% done", f"{prefix} softmax -n 2 -c 10", "", f"{prefix} {RELU}"]
    (log := tmp_path / "train.log").write_bytes(newline.join(step * 3).encode(encoding))
    inputs = read(log)
    assert keys(inputs) == keys(read(lines(CONV, RELU)))
    assert [(job.origin, job.count) for job in inputs.jobs] == [(f"{log}:1", 3)] * 3 + [(f"{log}:5", 3)]
    assert inputs.errors == 0
    assert "Skipped 3 lines with commands that dnnjit lacks: softmax (3)" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["train.log", "train.json"])
@pytest.mark.parametrize(
    "first", ["{'lr': 0.1}", '{"lr": 0.1}', '{"nodes": ["a", "b"]}', '{\n "lr": 0.1\n}', "{broken", '{"log": "\\n"}']
)
@pytest.mark.parametrize("form", [str, lambda line: json.dumps({"log": f"{line}\n", "stream": "stderr"})])
def test_a_log_that_looks_like_json_gives_its_commands(lines, tmp_path, name, first, form):
    text = "\n".join([first, *[form("step " * 20)] * 50, form(f"MIOpenDriver {RELU}"), ""])
    (log := tmp_path / name).write_text(text, newline="\r\n")
    inputs = read(log)
    assert (keys(inputs), inputs.errors) == (keys(read(lines(RELU))), 0)


def test_a_graph_that_looks_like_a_log_is_a_graph_even_if_cut_short(cli, tmp_path):
    graph = problems(MATRIX)[0].graph.set_name(f"MIOpenDriver {RELU}")
    (path := tmp_path / "saved").write_text(graph.to_json())
    assert keys(read(path)) == [graph.key()]
    path.write_text(graph.to_json()[:-20])
    for command in ("warm", "bench", "inspect"):
        assert "not valid JSON" in cli(command, path, status=2).err


def test_a_folder_gives_its_graphs_and_lines_and_passes_over_the_rest(lines, tmp_path):
    graph = problems(MATRIX)[0].graph
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "graph").write_text(graph.to_json(), "utf-8-sig")
    (tmp_path / "LICENSE").write_text("Permission is granted")
    (tmp_path / "weights.bin").write_bytes(bytes(range(256)) * 10)
    lines(CONV)
    inputs = read(tmp_path, forward=True)
    assert (keys(inputs), inputs.errors) == ([problems(CONV)[0].graph.key(), graph.key()], 0)


@pytest.mark.parametrize("command", ["warm", "bench --seconds 0", "inspect"])
def test_a_bad_line_is_named_and_the_others_still_run(cli, lines, command):
    path = lines(f"{CONV} --colour red", RELU, "conv -H 2 -y 5")
    done = cli(command, path, status=2)
    assert f"{path}:1: error: conv has no flag '--colour'" in done.err
    assert f"{path}:3: error: --fil_h (-y) 5 spans 5" in done.err
    assert "Built 1 graph" in done.out or "activ fwd" in done.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("warm missing.txt", "missing.txt: error: No such file"),
        ("warm empty.txt", "empty.txt: error: it holds no MIOpenDriver line"),
        ("warm cut.json", "cut.json: error: this is not valid JSON"),
        ("warm lines.txt --arch gfx9999", "unknown architecture 'gfx9999'"),
        ("warm lines.txt --fuse bias,rleu", "cannot fuse 'rleu'"),
        ("warm lines.txt --layout HWCN", "'HWCN' is not one of"),
        ("warm lines.txt --batch 0", "--batch"),
        ("warm lines.txt --bundle nowhere/b", "folder that can be written"),
        ("warm lines.txt --bundle lines.txt", "would replace the input"),
        ("warm lines.txt --forward", "--forward leaves nothing"),
        ("bench lines.txt --device gfx942", "cannot execute"),
        ("bench lines.txt --device tpu", "'tpu' is not a device"),
        ("bench lines.txt --chart lines.txt", "must be a .svg"),
        ("inspect lines.txt --dump lines.txt/inside", "Not a directory"),
        ("driver conv -n x", "(-n) x must be a whole number"),
        ("driver conv -V 9", "(-V) 9 must be"),
        ("driver gemm -m 4", "no gemm command"),
        ("frobnicate", "No such command"),
    ],
)
def test_bad_input_exits_with_2_and_loses_nothing(cli, lines, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    before = lines(f"{CONV} -F 2").read_text()
    Path("empty.txt").touch()
    Path("cut.json").write_text('{"nodes": [')
    assert message in cli(arguments, status=2).err
    assert Path("lines.txt").read_text() == before


ODD, SHOWN = "\x1b[2J[/bold]\n\r\t\x9b\u202e!", r"\x1b[2J[/bold]\n\r\t\x9b\u202e!"


@pytest.mark.parametrize("command", ["bench --seconds 0", "inspect"])
def test_names_cannot_steer_the_terminal(cli, tmp_path, command):
    document = json.loads(problems(RELU)[0].graph.to_json())
    for named in (document, *document["nodes"], *document["tensors"]):
        named["name"] = ODD + "\ud800"
    (folder := tmp_path / ODD).mkdir(parents=True)
    (folder / "good.json").write_text(json.dumps(document))
    document["tensors"][0]["dims"] = [0]
    (folder / "bad.json").write_text(json.dumps(document))
    done = cli(command, folder, status=2)
    assert SHOWN + r"\ud800" in done.out and f"{SHOWN}/bad.json: error" in done.err
    assert (done.out + done.err).replace("\n", "").isprintable()
    assert (done.out + done.err).count("[/bold]") == (done.out + done.err).count(SHOWN)


@pytest.mark.parametrize("words", ["{}", "--{}", "warm x --{}", "doctor {}", "warm x --bundle {}"])
def test_a_usage_error_escapes_what_it_quotes(cli, words):
    err = cli(*(Path(word.format(ODD[:-2])) for word in words.split()), status=2).err
    assert err.replace("\n", "").isprintable() and "[2J[/bold]\\" in err


def test_the_module_runs_and_reads_standard_input():
    process = start("warm", "-", stdin=subprocess.PIPE)
    out, err = process.communicate(f"MIOpenDriver {RELU}\nMIOpenDriver conv -k\n")
    assert process.returncode == 2
    assert "Built 1 graph" in out
    assert "<stdin>:2: error:" in err
    assert "Traceback" not in err

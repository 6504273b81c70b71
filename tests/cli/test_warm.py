import os
import re
import signal
import time

import pytest

import dnnjit
from dnnjit import cache
from dnnjit.interop.miopen import problems
from tests.cli.commands import CONV, MATRIX, RELU, start
from tests.support import check, handle
from tests.toolchain.toolchains import needs_hiprtc


def compiled(out):
    return int(re.search(r"compiled ([\d,]+) kernel", out)[1].replace(",", ""))


def without_a_compiler(monkeypatch, tmp_path, bundle):
    monkeypatch.setenv("DNNJIT_BUNDLE", str(bundle))
    monkeypatch.setenv("DNNJIT_NO_COMPILE", "1")
    monkeypatch.setenv("DNNJIT_CACHE_DIR", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("CXX", "no-such-compiler")


@needs_hiprtc
def test_workers_fill_the_cache_and_a_bundle_for_each_architecture(cli, lines, cold_cache, tmp_path, monkeypatch):
    command = ("warm --fuse bias,relu --arch gfx942 --arch gfx1100", lines(MATRIX), "--bundle", tmp_path / "b")
    first = cli(*command, "-j 2").out
    assert "Built 2 graphs for gfx942, gfx1100" in first
    assert compiled(first) >= 2
    content = (tmp_path / "b").read_bytes()
    assert compiled(cli(*command, "-j 1").out) == 0
    assert (tmp_path / "b").read_bytes() == content

    without_a_compiler(monkeypatch, tmp_path, tmp_path / "b")
    for architecture, instruction in (("gfx942", "mfma"), ("gfx1100", "wmma")):
        (problem,) = problems(MATRIX, handle(architecture), fuse=["bias", "relu"])
        assert any(instruction in kernel.source for kernel in problem.graph.kernels)
    assert "1 graph for gfx1100, gfx942" in cli("cache info").out
    assert "1 failed" in cli("warm --arch gfx942", lines(RELU), status=1).out


def test_a_dynamic_bundle_serves_other_sizes(cli, lines, tmp_path, monkeypatch):
    cli("warm --arch cpu --dynamic --forward", lines(CONV), "--bundle", tmp_path / "b")
    without_a_compiler(monkeypatch, tmp_path, tmp_path / "b")
    (problem,) = problems(f"{CONV} -F 1 -n 3 -H 11 -W 5", handle("cpu"))
    check(problem.graph.set_dynamic_shape_enabled())
    with pytest.raises(dnnjit.CompileError):
        problem.graph.set_dynamic_shape_enabled(False).build()


def test_a_missing_compiler_is_said_once(cli, lines, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert cli("warm --arch cpu", lines(CONV), status=1).err.count("no-such-compiler") == 1


@pytest.mark.slow
def test_it_picks_up_after_an_interrupt(cli, lines, cold_cache, tmp_path):
    count = 8
    path = lines(*(f"{RELU} -m 8 -A 0.{n + 1}" for n in range(count)))
    # This compiler holds its third job until it is told to go on, so the interrupt always comes midway.
    (compiler := tmp_path / "cxx").write_text(
        f"""#!/bin/sh
        [ "$1" = --version ] || mkdir {tmp_path}/1 || mkdir {tmp_path}/2 || mkdir {tmp_path}/3 || {{
            touch {tmp_path}/held; until [ -e {tmp_path}/go ]; do sleep 0.05; done; }}
        exec {os.environ.get("CXX", "c++")} "$@"
        """
    )
    compiler.chmod(0o755)
    arguments = ("warm", "--arch", "cpu", "-j", 2, path, "--bundle", tmp_path / "b")
    keywords = {"env": os.environ | {"CXX": str(compiler)}, "start_new_session": True}
    process = start(*arguments, **keywords, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    try:
        while not ((tmp_path / "held").exists() and any(e.kind == "kernel" for e in cache.current_store().entries())):
            assert process.poll() is None, process.communicate()
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
        _, err = process.communicate(timeout=60)
    finally:
        (tmp_path / "go").touch()
    assert process.returncode == 130
    assert "the same command picks up here" in err
    assert "Traceback" not in err
    assert not (tmp_path / "b").exists()
    kept = sum(entry.kind == "kernel" for entry in cache.current_store().entries())
    out, _ = start(*arguments, **keywords).communicate()
    assert f"Built {count} graphs" in out
    assert compiled(out) == sum(entry.kind == "kernel" for entry in cache.current_store().entries()) - kept


@pytest.mark.slow
@needs_hiprtc
def test_every_public_line_builds_into_a_bundle(cli, test_data, tmp_path, monkeypatch):
    command = ("warm --arch gfx942 --arch gfx1201", test_data / "miopen_commands")
    assert "Read 418 lines" in cli(*command, "--bundle", tmp_path / "b").err
    without_a_compiler(monkeypatch, tmp_path, tmp_path / "b")
    assert compiled(cli(*command).out) == 0

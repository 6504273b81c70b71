"""hiprtc and NVRTC in their worker processes, and finding them."""

import dataclasses
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from dnnjit import CompileError, DeviceError, Error, NotSupportedError
from dnnjit.backends.gpu.targets import gpu_target
from dnnjit.runtime.devices.offline import OfflineDevice
from dnnjit.toolchain import code_objects, libraries, workers
from dnnjit.toolchain.cxx import CxxCompiler
from dnnjit.toolchain.rtc import HiprtcCompiler
from tests.toolchain.toolchains import needs_hiprtc, needs_nvrtc

KERNEL = 'extern "C" __global__ void k(float* p) { p[threadIdx.x] = erff(p[blockIdx.x]) + gridDim.x; }'
BOTH = [pytest.param("gfx942", marks=needs_hiprtc), pytest.param("sm_80", marks=needs_nvrtc)]


@pytest.mark.parametrize("architecture", BOTH)
def test_threads_each_get_their_own_binary(architecture):
    compiler = OfflineDevice(architecture).compiler
    names = [f"kernel{n}" for n in range(4)]
    with ThreadPoolExecutor(2) as pool:
        binaries = pool.map(compiler.compile, [KERNEL.replace(" k(", f" {name}(") for name in names])
    assert [code_objects.read(binary, name).name for binary, name in zip(binaries, names)] == names


@pytest.mark.parametrize("architecture", BOTH)
def test_an_error_keeps_source_options_and_log(architecture):
    compiler = OfflineDevice(architecture).compiler
    with pytest.raises(CompileError, match="nonsense") as caught:
        compiler.compile("nonsense here;")
    assert (caught.value.source, caught.value.options) == ("nonsense here;", compiler.options)
    assert "error" in caught.value.log


@needs_hiprtc
@pytest.mark.parametrize(
    ("architecture", "source"), [("gfx9999", KERNEL), ("gfx942", f"#pragma clang __debug crash\n{KERNEL}")]
)
def test_an_unknown_architecture_or_a_crash_leaves_the_caller_alive(architecture, source):
    with pytest.raises(CompileError, match=architecture) as caught:
        HiprtcCompiler(architecture).compile(source)
    assert caught.value.source == source
    assert code_objects.read(HiprtcCompiler("gfx942").compile(KERNEL), "k").architecture == "gfx942"


@needs_hiprtc
def test_an_idle_workers_death_costs_nothing():
    compiler = HiprtcCompiler("gfx942")
    before = compiler.compile(KERNEL)
    for worker in list(workers._workers):
        worker.process.kill()
    assert compiler.compile(KERNEL) == before


@needs_hiprtc
def test_appended_options_change_the_identity_and_take_effect(monkeypatch):
    compiler = HiprtcCompiler("gfx942")
    plain = compiler.identity
    monkeypatch.setenv("HIPRTC_COMPILE_OPTIONS_APPEND", "-Dk=renamed")
    assert compiler.identity != plain
    assert b"renamed" in compiler.compile(KERNEL)
    monkeypatch.undo()
    assert compiler.identity == plain
    assert b"renamed" not in compiler.compile(KERNEL)


@needs_hiprtc
def test_an_unguarded_script_may_fork_and_its_workers_die_with_it(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent(f"""
        import os, sys
        from dnnjit.toolchain import rtc, workers
        compiler = rtc.HiprtcCompiler("gfx942")
        binary = compiler.compile({KERNEL!r})
        if not os.fork():
            sys.exit(compiler.compile({KERNEL!r}) != binary)
        (worker,) = workers._workers
        print(os.wait()[1], worker.process.poll(), worker.process.pid, flush=True)
        input()
        """)
    )
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        child_status, worker_status, worker = parent.stdout.readline().split()
        assert (child_status, worker_status) == ("0", "None")
        handle = os.pidfd_open(int(worker))
        parent.send_signal(signal.SIGKILL)
    assert select.select([handle], [], [], 30)[0], "the worker outlived its parent"
    os.close(handle)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine on which only ROCM_PATH and the user's data folder can hold ROCm."""
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "own"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    folders = libraries._rocm_folders
    monkeypatch.setattr(libraries, "_rocm_folders", lambda: (f for f in folders() if f.is_relative_to(tmp_path)))
    return tmp_path


def plant(root, name, contents=b"a library"):
    (root / "lib").mkdir(parents=True, exist_ok=True)
    (root / "lib" / name).write_bytes(contents)
    return root / "lib" / name


def test_the_machines_own_rocm_comes_before_the_fetched_one(machine):
    device = OfflineDevice("gfx942")
    assert device.target == gpu_target("gfx942")
    with pytest.raises(CompileError, match="dnnjit toolchain install"):
        _ = device.compiler.identity
    fetched = plant(libraries.install_folder(), "libhiprtc.so.6")
    assert libraries.rocm_library("hiprtc") == fetched
    identity = HiprtcCompiler("gfx942").identity
    own = plant(machine / "own", "libhiprtc.so.6", b"b library")
    assert libraries.rocm_library("hiprtc") == own
    assert HiprtcCompiler("gfx942").identity != identity


@needs_hiprtc
def test_a_broken_or_crashing_library_is_a_compile_error(machine):
    plant(machine / "own", "libhiprtc.so.6")
    with pytest.raises(CompileError, match=r"(?s)died .*dlopen"):
        HiprtcCompiler("gfx942").compile(KERNEL)
    crash = 'extern "C" void hiprtcCreateProgram() { __builtin_abort(); }'
    plant(machine / "own", "libhiprtc.so.6", CxxCompiler([]).compile(crash))
    with pytest.raises(CompileError, match="died while compiling for gfx942: Aborted"):
        HiprtcCompiler("gfx942").compile(KERNEL)


@needs_hiprtc
def test_a_compiler_that_hangs_is_stopped(machine, monkeypatch):
    hang = '#include <unistd.h>\nextern "C" void hiprtcCreateProgram() { pause(); }'
    plant(machine / "own", "libhiprtc.so.6", CxxCompiler([]).compile(hang))
    monkeypatch.setattr(workers, "_TIMEOUT", 0.2)
    before = set(workers._workers)
    with pytest.raises(CompileError, match="no answer"):
        HiprtcCompiler("gfx942").compile(KERNEL)
    assert workers._workers == before


@needs_hiprtc
def test_a_compiler_is_probed_for_buffer_builtins_once(monkeypatch):
    assert OfflineDevice("gfx942").target.has_buffer_builtins
    monkeypatch.setenv("HIPRTC_COMPILE_OPTIONS_APPEND", "-D__builtin_amdgcn_make_buffer_rsrc=absent")
    assert not OfflineDevice("gfx942").target.has_buffer_builtins
    monkeypatch.setattr(workers, "run", None)
    assert not OfflineDevice("gfx942").target.has_buffer_builtins


@pytest.fixture
def real_hiprtc():
    """It comes before `machine` among a test's arguments."""
    return libraries.rocm_library("hiprtc").resolve()


def altered_copy(hiprtc, folder, *replacements):
    """A ROCm whose hiprtc has other text in it, and whose comgr has no versioned name, as in PyTorch's wheels."""
    code = hiprtc.read_bytes()
    for old, new in replacements:
        code = re.sub(old, lambda found, new=new: new.ljust(len(found[0]), b"\0"), code)
    plant(folder, "libhiprtc.so", code + repr(replacements).encode())  # Another build has another fingerprint.
    shutil.copy(hiprtc.with_name("libamd_comgr.so"), folder / "lib")
    for other in hiprtc.parent.glob("*.so*"):
        if not other.name.startswith(("libhiprtc.", "libamd_comgr.")):
            (folder / "lib" / other.name).symlink_to(other)


@needs_hiprtc
@pytest.mark.parametrize(
    "replacements",
    [
        [],
        [(rb"libamd_comgr\.so\.\d", b"libamd_comgr.so"), (rb"\$ORIGIN/\.", b"/nowhere")],
        [(rb"hiprtc-no-builtin-header", b"hiprtc-an-unknown-option")],
    ],
    ids=["comgr under another name", "comgr opened by its bare name", "before 6.3"],
)
def test_other_builds_of_hiprtc_compile(real_hiprtc, machine, replacements):
    altered_copy(real_hiprtc, machine / "own", *replacements)
    compiler = HiprtcCompiler("gfx942")
    assert compiler.compile(KERNEL).startswith(b"\x7fELF")
    assert compiler._abilities().takes_own_header == (b"unknown" not in b"".join(new for _, new in replacements))
    shutil.rmtree(machine / "own")


@pytest.mark.parametrize("package", ["torch", "_rocm_sdk_core"])
def test_the_rocm_that_torch_will_load_comes_first_and_whole(machine, monkeypatch, package):
    for root in (machine / "own", machine / "site" / package):
        planted = [plant(root, f"lib{name}.so") for name in ("hiprtc", "amd_comgr", "amdhip64")]
    (root / "__init__.py").touch()
    monkeypatch.syspath_prepend(machine / "site")
    assert [libraries.rocm_library("hiprtc"), libraries.comgr_library(), libraries.hip_runtime_library()] == planted


@pytest.mark.parametrize("release", [12, 13])
def test_nvrtc_is_of_the_bindings_release(tmp_path, monkeypatch, release):
    (tmp_path / "nvidia").mkdir()
    (tmp_path / "nvidia" / "__init__.py").touch()
    planted = {12: plant(tmp_path / "nvidia/cuda_nvrtc", "libnvrtc.so.12")}
    planted[13] = plant(tmp_path / "nvidia/cu13", "libnvrtc.so.13")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(libraries, "cuda_release", lambda: release)
    assert libraries.nvrtc_library() == planted[release]


@pytest.mark.parametrize(("name", "like"), [("gfx1154", "gfx1150"), ("gfx951", "gfx942"), ("sm_130", "sm_90")])
def test_a_later_card_of_a_known_family_warns_once(name, like):
    with pytest.warns(RuntimeWarning, match=f"{name}.*{like}") as caught:
        targets = {gpu_target(name), gpu_target(f"{name}:xnack-")}
    lds_bytes = 99 << 10 if like == "sm_90" else gpu_target(like).lds_bytes  # the least of any card since sm_80
    wanted = dataclasses.replace(gpu_target(like), name=name, lds_bytes=lds_bytes, fp8=())
    assert len(caught) == 1 and targets == {wanted}


@pytest.mark.parametrize("name", ["gfx1170", "gfx1300", "gfx803", "sm_70", "sm_90 -G", "gfx1154\n"])
def test_a_card_of_no_known_family_is_refused(name):
    with pytest.raises(NotSupportedError, match="unknown architecture"):
        gpu_target(name)


@pytest.mark.parametrize("system", ["win32", "darwin"])
def test_another_system_is_told_so(system):
    script = f"import sys; sys.platform = {system!r}; import dnnjit"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert f"ImportError: dnnjit runs on Linux only, and this system is {system}" in done.stderr


@needs_hiprtc
def test_a_failed_install_leaves_nothing_to_find_and_a_second_one_works(machine, monkeypatch):
    rattler = pytest.importorskip("rattler", reason="the toolchain extra is not installed")
    attempts = []

    async def solve(*arguments, **keywords):
        return []

    async def install(records, target_prefix, show_progress):
        attempts.append(plant(target_prefix, "libhiprtc.so.6"))
        if len(attempts) == 1:
            raise OSError("the disk is full")

    monkeypatch.setattr(rattler, "solve", solve)
    monkeypatch.setattr(rattler, "install", install)
    with pytest.raises(Error, match="the disk is full"):
        libraries.install()
    assert libraries.rocm_library("hiprtc") is None
    assert libraries.install() == libraries.install() == libraries.rocm_library("hiprtc").parents[1]
    assert len(attempts) == 2


def test_a_bare_architecture_cannot_execute():
    device = OfflineDevice("gfx90a:sramecc+:xnack-")
    assert (device.name, device.can_execute) == ("gfx90a", False)
    with pytest.raises(DeviceError, match="sim:gfx90a"):
        device.allocate(16)
    with pytest.raises(NotSupportedError, match="gfx9999"):
        OfflineDevice("gfx9999")

"""Finding the vendors' libraries, and fetching ROCm's for a machine that has none."""

from __future__ import annotations

import functools
import hashlib
import importlib.machinery
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from dnnjit._errors import Error, NotSupportedError

_OLDEST_ROCM = (6,)


def install_folder() -> Path:
    """Where `install` puts ROCm's compiler."""
    import platformdirs

    return platformdirs.user_data_path("dnnjit") / "rocm"


def install(*, show_progress: bool = False) -> Path:
    """Fetches conda-forge's HIP runtime and hiprtc, and gives their folder. A failure leaves nothing in it."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise NotSupportedError(
            f"hiprtc is built for x86-64 Linux only, and this is {platform.machine()} {sys.platform}"
        )
    import asyncio

    import filelock

    try:
        import rattler
    except ImportError as error:
        raise NotSupportedError("fetching hiprtc needs py-rattler: pip install 'dnnjit[toolchain]'") from error

    async def fetch(prefix: Path) -> None:
        records = await rattler.solve(
            ["conda-forge"], ["hip-runtime-amd >=6.3"], virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, target_prefix=prefix, show_progress=show_progress)

    folder = install_folder()
    staging = folder.with_suffix(".partial")  # The libraries find one another by relative paths, so they can move.
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not _first_library("hiprtc", [folder / "lib"]):
                shutil.rmtree(staging, ignore_errors=True)
                asyncio.run(fetch(staging))
                shutil.rmtree(folder, ignore_errors=True)
                staging.rename(folder)
    except Exception as error:  # rattler's exceptions share no base class.
        raise Error(f"could not install hiprtc into {folder}: {error}") from error
    return folder


def rocm_library(name: str) -> Path | None:
    """A ROCm library, such as `hiprtc`: torch's, else the machine's own, else the one that `install` fetched."""
    return _first_library(name, _rocm_folders())


def comgr_library() -> Path | None:
    """The compiler proper. It must be of hiprtc's release, so the one beside hiprtc comes first."""
    hiprtc = rocm_library("hiprtc")
    return _first_library("amd_comgr", [*([hiprtc.parent] if hiprtc else []), *_rocm_folders()])


def hip_runtime_library() -> Path | None:
    """The libamdhip64 that is loaded, or that PyTorch would load: a second copy could not use its streams."""
    with open("/proc/self/maps") as maps:
        if loaded := re.search(r" (/.*/libamdhip64[^/\n]*\.so[^/\n ]*)$", maps.read(), re.MULTILINE):
            return Path(loaded[1])
    return rocm_library("amdhip64")


@functools.cache
def cuda_release() -> int:
    """The major version of cuda-bindings, which works with no other release's NVRTC. 0 if it is missing."""
    import importlib.metadata

    try:
        return int(importlib.metadata.version("cuda-bindings").partition(".")[0])
    except importlib.metadata.PackageNotFoundError:
        return 0


def nvrtc_library() -> Path | None:
    """The bindings' NVRTC, from NVIDIA's wheels, else from a CUDA toolkit."""
    release = cuda_release()
    toolkits = filter(None, [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"])
    folders = [*_package_folders("nvidia", f"cu{release}/lib"), *_package_folders("nvidia", "cuda_nvrtc/lib")]
    folders += [Path(toolkit, "lib64") for toolkit in toolkits]
    return next(filter(Path.exists, (folder / f"libnvrtc.so.{release}" for folder in folders)), None)


def version_of(library: Path) -> tuple[int, ...]:
    """The version in a library's file name, which is empty for a bare `libNAME.so`."""
    found = re.search(r"\.so((?:\.\d+)*)", library.resolve().name)
    return tuple(map(int, found[1].split(".")[1:])) if found else ()


@functools.cache
def fingerprint(library: Path) -> str:
    """Tells builds of a library apart, and is equal for copies: an ELF file's first pages hold its build ID."""
    with library.open("rb") as file:
        digest = hashlib.sha256(file.read(8192)).hexdigest()[:16]
    return f"{library.resolve().name}:{library.stat().st_size}:{digest}"


def bind_hip_python(name: str, library: Path) -> None:
    """Makes hip-python load this very library. Left alone, it sees neither a loaded copy nor the fetched one."""
    from rocm.bindings.util import paths

    search = paths.get_library_path
    paths.get_library_path = lambda wanted, *rest: os.fsencode(library) if wanted == name else search(wanted, *rest)


def _rocm_folders() -> Iterator[Path]:
    # A process can hold only one release, and torch will load its own whatever the variables say.
    yield from _package_folders("torch", "lib")
    yield from _package_folders("_rocm_sdk_core", "lib")
    for variable in ("ROCM_PATH", "ROCM_HOME"):
        if root := os.environ.get(variable):
            yield Path(root, "lib")
    yield Path("/opt/rocm/lib")
    for folder in [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), "/usr/lib64", "/usr/lib/x86_64-linux-gnu"]:
        # Some distributions still package a ROCm that is too old to be of use.
        if folder and (hiprtc := _first_library("hiprtc", [Path(folder)])) and version_of(hiprtc) >= _OLDEST_ROCM:
            yield Path(folder)
    yield install_folder() / "lib"


def _package_folders(package: str, inside: str) -> list[Path]:
    spec = importlib.machinery.PathFinder.find_spec(package)
    return [Path(root, inside) for root in (spec and spec.submodule_search_locations) or ()]


def _first_library(name: str, folders: Iterable[Path]) -> Path | None:
    # Trying names is far quicker than listing a system's library folder.
    for folder in folders:
        if folder.is_dir():
            for suffix in ("", *(f".{major}" for major in range(15, 1, -1))):
                if os.path.exists(path := f"{folder}/lib{name}.so{suffix}"):
                    return Path(path).absolute()
    return None

"""The commands and their options. Each imports its own module when it runs, so that the others start quickly."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Exit, Option

import dnnjit
from dnnjit import _settings
from dnnjit._errors import Error
from dnnjit.cli import caching
from dnnjit.cli.console import Status, complain, say
from dnnjit.cli.inputs import Inputs, open_handle
from dnnjit.frontends.miopen.layers import Changes

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
toolchain_app = typer.Typer(help="Get hiprtc on a machine without ROCm.", no_args_is_help=True)
app.add_typer(caching.app, name="cache")
app.add_typer(toolchain_app, name="toolchain")

_LINES = "For MIOpenDriver lines"
Files = Annotated[
    list[Path],
    Argument(
        metavar="FILE",
        help="JSON graphs, .onnx models, files or logs of MIOpenDriver lines, folders of these, or - for stdin.",
        readable=False,
    ),
]
Batch = Annotated[int | None, Option(min=1, metavar="N", help="Replace the batch size.", rich_help_panel=_LINES)]
Layout = Annotated[
    str | None, Option("--layout", metavar="NCHW|NHWC", help="Replace every tensor's layout.", rich_help_panel=_LINES)
]
Fuse = Annotated[
    list[str] | None,
    Option(metavar="STEP,...", help="Append steps, such as bias,relu, to each forward pass.", rich_help_panel=_LINES),
]
Forward = Annotated[
    bool, Option("--forward", "--forward-only", help="Leave out the backward passes.", rich_help_panel=_LINES)
]
Shape = Annotated[
    list[str] | None,
    Option(metavar="NAME=1,3,...", help="The sizes of an input; may be repeated.", rich_help_panel="For ONNX models"),
]
Device = Annotated[str | None, Option(metavar="D", help="hip[:N], cuda[:N], cpu or sim:ARCH. By default, the best.")]
Json = Annotated[bool, Option("--json", help="Print the results as JSON.")]


def _items(given: list[str] | None) -> tuple[str, ...]:
    """An option may be repeated, and each use may list several items."""
    return tuple(item.strip() for text in given or () for item in text.split(",") if item.strip())


def _changes(batch: int | None, layout: str | None, fuse: list[str] | None) -> Changes:
    return Changes(batch, layout, tuple(map(str.lower, _items(fuse))))


def _say_version(is_asked: bool) -> None:
    if is_asked:
        say("dnnjit", dnnjit.__version__)
        raise Exit()


@app.callback()
def _program(
    version: Annotated[
        bool, Option("--version", callback=_say_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Fuse, compile and run graphs of DNN operations. Exit status: 0 done, 1 a check or build failed, 2 bad input."""


@app.command()
def warm(
    files: Files,
    arch: Annotated[
        list[str] | None, Option(metavar="A", help="gfx942, sm_90, cpu, ...; may be repeated. By default, the device.")
    ] = None,
    jobs: Annotated[
        int | None,
        Option("--jobs", "-j", min=1, max=1024, metavar="N", help="Graphs at a time. By default, the cores."),
    ] = None,
    bundle: Annotated[Path | None, Option(metavar="OUT", help="Also write everything into this one file.")] = None,
    dynamic: Annotated[bool, Option("--dynamic", help="Compile the kernels for every batch and image size.")] = False,
    batch: Batch = None,
    layout: Layout = None,
    fuse: Fuse = None,
    forward: Forward = False,
    shape: Shape = None,
) -> None:
    """Compile ahead of time. No GPU is needed."""
    from dnnjit.cli.warm import check_output, warm

    handles = [open_handle(name) for name in _items(arch)] or [open_handle(None)]
    if bundle:
        check_output(bundle, files)
    inputs = Inputs(files, _changes(batch, layout, fuse), forward, None, shape or ())
    raise Exit(warm(inputs, handles, jobs or _settings.cores(), bundle, dynamic))


@app.command()
def bench(
    files: Files,
    device: Device = None,
    tune: Annotated[bool, Option("--tune", help="Time the best few plans, and remember the winner.")] = False,
    as_json: Json = False,
    chart: Annotated[Path | None, Option(metavar="OUT.svg", dir_okay=False, help="Draw the results.")] = None,
    check_all: Annotated[bool, Option("--check-all", help="Compare every element, however long it takes.")] = False,
    seconds: Annotated[
        float, Option(min=0, max=3600, metavar="S", help="How long to time each problem; 0 only verifies.")
    ] = 0.2,
    profile: Annotated[bool, Option("--profile", help="Add a table of each problem's kernels.")] = False,
    batch: Batch = None,
    layout: Layout = None,
    fuse: Fuse = None,
    forward: Forward = False,
    shape: Shape = None,
) -> None:
    """Verify each problem, then time it."""
    from dnnjit.cli.bench import Settings, bench, check_chart_path

    (handle := open_handle(device)).device.require_execution()
    if chart:
        check_chart_path(chart)
    inputs = Inputs(files, _changes(batch, layout, fuse), forward, handle, shape or ())
    settings = Settings(tune, check_all, seconds if seconds > 0 else 0, profile)
    raise Exit(bench(inputs, handle, settings, as_json, chart))


@app.command(context_settings={"allow_interspersed_args": False})
def driver(
    words: Annotated[list[str], Argument(metavar="COMMAND FLAGS", help="`COMMAND --help` lists its flags.")],
    device: Device = None,
) -> None:
    """Run a MIOpenDriver command: conv, bnorm, prelu, activ, pool or CBAInfer."""
    from dnnjit.cli.driver import driver

    raise Exit(driver(words, device))


@app.command()
def inspect(
    files: Files,
    arch: Annotated[str | None, Option(metavar="A", help="gfx942, sm_90, cpu, ... By default, the device.")] = None,
    as_json: Json = False,
    dump: Annotated[
        Path | None, Option(metavar="DIR", file_okay=False, help="Write sources, code objects and launches.json.")
    ] = None,
    batch: Batch = None,
    layout: Layout = None,
    fuse: Fuse = None,
    forward: Forward = False,
    shape: Shape = None,
) -> None:
    """Show the fusion, and each kernel's schedule, registers, LDS, occupancy and hot loop."""
    from dnnjit.cli.inspection import inspect

    handle = open_handle(arch)
    inputs = Inputs(files, _changes(batch, layout, fuse), forward, handle, shape or ())
    raise Exit(inspect(inputs, handle.device, as_json, dump))


@app.command()
def doctor() -> None:
    """List the devices, compilers and cache found, and how to mend what is missing."""
    from dnnjit.cli.doctor import doctor

    raise Exit(doctor())


@app.command()
def selftest(
    device: Device = None,
    as_json: Json = False,
    only: Annotated[list[str] | None, Option(metavar="CHECK,...", help="Run only these checks.")] = None,
    time_limit: Annotated[float, Option(max=86400, metavar="S", help="Stop a check's process after this long.")] = 300,
) -> None:
    """Check every kernel family, streams, capture and the cache on a device. The report holds nothing personal."""
    from dnnjit.cli.selftest import selftest

    raise Exit(selftest(device, _items(only), time_limit, as_json))


@toolchain_app.command()
def install() -> None:
    """Fetch hiprtc from conda-forge. dnnjit then finds it by itself."""
    from dnnjit.toolchain import libraries

    try:
        folder = libraries.install(show_progress=True)
    except Error as error:
        complain(error)
        raise Exit(Status.FAILED) from None
    say(f"hiprtc is in {folder}")
    if (used := libraries.rocm_library("hiprtc")) and not used.is_relative_to(folder):
        say(f"This machine's own {used} comes first")

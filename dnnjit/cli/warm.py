"""`dnnjit warm`: compile graphs ahead of time, into the cache and perhaps a bundle."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path

from dnnjit import cache
from dnnjit._errors import Error
from dnnjit.cache.bundle import check_bundle_path
from dnnjit.cli.console import Status, complain, counted, message_and_log, note, say, size
from dnnjit.cli.inputs import Inputs
from dnnjit.graph.graph import Graph
from dnnjit.runtime.handle import Handle, create_handle

_REPORT_EVERY = 10.0  # seconds, where there is no terminal to draw a bar on


@dataclass(frozen=True)
class _Task:
    origin: str
    graph: str  # as JSON
    device: str
    is_dynamic: bool
    wants_entries: bool


@dataclass(frozen=True)
class _Outcome:
    compiles: int = 0
    entries: dict[str, bytes] = field(default_factory=dict)
    error: str = ""
    warnings: tuple[str, ...] = ()
    log: str = ""  # the compiler's


def _build(task: _Task) -> _Outcome:
    before, entries, failure, log = cache.cache_info().compiles, {}, "", ""
    with warnings.catch_warnings(record=True) as caught:
        try:
            graph = Graph.from_json(task.graph, create_handle(task.device), is_dynamic_shape_enabled=task.is_dynamic)
            entries = graph._warm()
        except Exception as error:  # even a fault of dnnjit's own in one graph must not cost the others
            failure, log = message_and_log(error if isinstance(error, Error) else f"internal error: {error!r}")
    messages = tuple(str(warning.message) for warning in caught)
    return _Outcome(cache.cache_info().compiles - before, entries if task.wants_entries else {}, failure, messages, log)


def _end_with_parent() -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(Status.INTERRUPTED)

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """Processes started meanwhile inherit the mask, and so leave Ctrl-C to this one."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@contextlib.contextmanager
def _outcomes(tasks: Sequence[_Task], workers: int) -> Iterator[Iterator[tuple[_Task, _Outcome]]]:
    """In the order of finishing. Fusion and code generation are Python, so only processes keep every core busy."""
    if workers == 1:
        yield ((task, _build(task)) for task in tasks)
        return
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _end_with_parent) as pool:
        try:
            with _interrupts_held():
                futures = {pool.submit(_build, task): task for task in tasks}
            yield ((futures.pop(future), future.result()) for future in as_completed(futures))
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            raise


def check_output(bundle: Path, inputs: Sequence[Path]) -> None:
    """Before the long work, not after it."""
    if bundle.is_dir() or not os.access(bundle.parent, os.W_OK) or not bundle.parent.is_dir():
        raise Error(f"the bundle {bundle} must be a file in a folder that can be written")
    if bundle.exists() and any(path.exists() and bundle.samefile(path) for path in inputs):
        raise Error(f"the bundle would replace the input {bundle}")
    check_bundle_path(bundle)


def warm(inputs: Inputs, handles: Sequence[Handle], workers: int, bundle: Path | None, is_dynamic: bool) -> Status:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    devices = {handle.device.name: handle.device for handle in handles}
    if not cache.current_bundles():
        for device in devices.values():
            _ = device.compiler.identity  # a missing compiler is said once, not for each graph
    graphs = [(job.origin, job.graph.to_json()) for job in inputs.jobs]
    tasks = [_Task(*graph, device, is_dynamic, bundle is not None) for graph in graphs for device in devices]
    entries: dict[str, bytes] = {}
    warned: set[str] = set()
    built = failed = compiles = 0
    start = reported = time.monotonic()
    console = Console(stderr=True)
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, redirect_stdout=False)
    try:
        with bar, _outcomes(tasks, min(workers, len(tasks))) as outcomes:
            progress = bar.add_task("Building", total=len(tasks))
            for task, outcome in outcomes:
                for message in set(outcome.warnings) - warned:
                    warned.add(message)
                    note(f"dnnjit: warning: {message}")
                if outcome.error:
                    complain(f"for {task.device}: {outcome.error}", task.origin, outcome.log)
                built, failed = built + (not outcome.error), failed + bool(outcome.error)
                compiles += outcome.compiles
                entries |= outcome.entries
                bar.advance(progress)
                if not console.is_terminal and time.monotonic() - reported > _REPORT_EVERY:
                    reported = time.monotonic()
                    note(f"{built + failed:,} of {len(tasks):,} done")
    except (KeyboardInterrupt, BrokenProcessPool) as cause:
        was_asked = isinstance(cause, KeyboardInterrupt)
        why = "Interrupted" if was_asked else "A worker process was killed (out of memory? try a smaller -j)"
        note(f"{why} after {built:,} of {len(tasks):,} graphs. They are in the cache: the same command picks up here.")
        return Status.INTERRUPTED if was_asked else Status.FAILED

    summary = f"Built {counted(built, 'graph')} for {', '.join(devices)} in {time.monotonic() - start:.1f} s"
    problems = [f"{failed:,} failed"] * bool(failed) + [counted(inputs.errors, "bad input")] * bool(inputs.errors)
    say("; ".join([summary, f"compiled {counted(compiles, 'kernel')}", *problems]))
    if bundle and built:
        cache.write_bundle(bundle, entries)
        say(f"Wrote {bundle} ({size(bundle.stat().st_size)}){', without those' if problems else ''}")
    return Status.of(failed=failed, bad_input=inputs.errors)

"""`dnnjit cache`: looking after the store."""

from __future__ import annotations

import time
from collections import Counter

import typer

from dnnjit import cache
from dnnjit._errors import Error
from dnnjit.cli.console import Status, complain, counted, say, say_fields, size

app = typer.Typer(help="Show, check or empty the kernel cache.", no_args_is_help=True)


def _bundles() -> tuple[list[cache.Bundle], int]:
    """Those in DNNJIT_BUNDLE that can be read, and how many cannot."""
    bundles = []
    for path in (paths := cache.bundle_paths()):
        try:
            bundles.append(cache.read_bundle(path))
        except Error as error:
            complain(error)
    return bundles, len(paths) - len(bundles)


@app.command()
def info() -> None:
    """Where the cache is, how full, and which bundles are in use."""
    store = cache.current_store()
    kinds = Counter(entry.kind for entry in store.entries())
    nouns = {"plan": "plan", "kernel": "kernel", "tuning": "tuning record"}
    entries = ", ".join(counted(kinds[kind], noun) for kind, noun in nouns.items())
    fields = {"folder": store.directory, "size": f"{size(store.volume())} of {size(store.limit)}", "entries": entries}
    say_fields(fields.items())
    bundles, unusable = _bundles()
    for bundle in bundles:
        graphs = sum(key.startswith("graph/") for key in bundle.keys)
        platforms = sorted({key.split("/")[1] for key in bundle.keys if key.startswith("code/")})
        say_fields([("bundle", f"{bundle.name}: {counted(graphs, 'graph')} for {', '.join(platforms)}")])
    raise typer.Exit(Status.of(failed=unusable))


@app.command("list")
def list_entries() -> None:
    """Every entry, the most recently used first."""
    for entry in cache.current_store().entries():
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        say(f"{used} {size(entry.nbytes):>10}  {entry.label or entry.key}")


@app.command()
def verify() -> None:
    """Check every entry's checksum, in the bundles too, and remove the cache's damaged ones."""
    store = cache.current_store()
    try:
        removed = store.verify()
    except Error as error:
        complain(f"{error}; `dnnjit cache clear` starts it afresh")
        raise typer.Exit(Status.FAILED) from None
    for key in removed:
        say(f"Removed the damaged entry {key}")
    say(f"{store.directory}: {counted(len(store.entries()), 'sound entry', 'sound entries')}, {len(removed):,} damaged")
    bundles, unusable = _bundles()
    failed = bool(removed or unusable)
    for bundle in bundles:
        sound = len(bundle.keys) - (damaged := len(bundle.damaged_keys()))
        say(f"{bundle.name}: {counted(sound, 'sound entry', 'sound entries')}, {damaged:,} damaged")
        failed = failed or bool(damaged) or not sound
    raise typer.Exit(Status.of(failed=failed))


@app.command()
def clear() -> None:
    """Remove every entry. Bundles and other files are left alone."""
    store = cache.current_store()
    say(f"Removed {counted(store.clear(), 'entry', 'entries')} from {store.directory}")

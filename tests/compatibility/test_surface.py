"""Every name, call and flag that commit c222a72 offered is still accepted. Additions are free."""

import functools
import importlib
import json
import lzma

import pytest

import dnnjit
from tests.compatibility.record import SAMPLES, commands, parameters

SURFACE = json.loads(lzma.decompress((SAMPLES / "surface.json.xz").read_bytes()))
# These take their old name by keyword, and the same values as before in the old place.
ALIASES = {"tensor_dict": "tensor_to_device_buffer", "device": "stream"}


def refusals(before, now):
    """How a call that fitted the earlier parameters could fail, or mean something else."""
    positional = [name for name, kind, *_ in now if kind.startswith("POSITIONAL")]
    named = {name: (kind, default) for name, kind, *default in now}
    was_open = any(kind.startswith("VAR") for _, kind, *_ in before)
    known = {"self", "cls", *(name for name, *_ in before)}
    for at, (name, kind, *default) in enumerate(before):
        if kind.startswith("VAR") or name in ("self", "cls"):
            continue
        if kind.startswith("POSITIONAL") and positional[at : at + 1] not in ([name], [ALIASES.get(name)]):
            yield f"{name} is no longer argument {at}"
        elif name not in named or (named[name][0] == "POSITIONAL_ONLY" and kind != "POSITIONAL_ONLY"):
            yield f"{name} is no longer a keyword"
        elif default and named[name][1] != default:
            yield f"{name} no longer defaults to {default[0]}"
    for name, (kind, default) in named.items():
        if name not in known and not (default or kind.startswith("VAR") or was_open):
            yield f"{name} is new and has no default"


@pytest.mark.parametrize("path", SURFACE["names"])
def test_names_and_calls_are_still_accepted(path):
    module, faults = importlib.import_module(path), []
    for name, before in SURFACE["names"][path].items():
        try:
            thing = functools.reduce(getattr, name.split("."), module)
        except AttributeError:
            faults.append(f"{name} is gone")
        else:
            faults += [f"{name}: {fault}" for fault in refusals(before, parameters(thing))] if before else []
    assert not faults, "\n".join(faults)
    offered = {name.partition(".")[0] for name in SURFACE["names"][path]}
    assert offered <= set(getattr(module, "__all__", vars(module)))


def test_hipdnn_still_takes_a_device_in_the_place_of_a_stream():
    assert dnnjit.hipdnn.create_handle("sim:gfx942").device.name == "sim:gfx942"


def test_commands_keep_their_flags_and_defaults():
    now = dict(commands())
    for command, flags in SURFACE["commands"].items():
        assert flags.items() <= now[command].items(), command


@pytest.mark.parametrize(
    ("now", "is_refused"),
    [
        (lambda x, axis=0, more=None, *, name="": None, False),
        (lambda axis, x=0, *, name="": None, True),
        (lambda x, axis=1, *, name="": None, True),
        (lambda x, axis=0, *, label="": None, True),
        (lambda x, axis=0, *, name="", needed: None, True),
        (lambda x, /, axis=0, *, name="": None, True),
    ],
)
def test_a_changed_signature_is_noticed(now, is_refused):
    assert any(refusals(parameters(lambda x, axis=0, *, name="": None), parameters(now))) == is_refused

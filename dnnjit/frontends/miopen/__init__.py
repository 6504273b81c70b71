"""MIOpenDriver command lines as graphs.

for problem in problems("convfp16 -n 8 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1 -F 1", fuse=["bias", "relu"]):
    problem.graph.build()
"""

from __future__ import annotations

from collections.abc import Sequence

from dnnjit._errors import GraphError
from dnnjit.frontends.miopen.builders import BUILDERS, DriverLine, Problem
from dnnjit.frontends.miopen.flags import Command
from dnnjit.frontends.miopen.layers import Changes
from dnnjit.frontends.miopen.logs import find_commands
from dnnjit.runtime.handle import Handle

__all__ = ["Problem", "find_commands", "problems"]


def problems(
    line: str,
    handle: Handle | None = None,
    *,
    batch: int | None = None,
    layout: str | None = None,
    fuse: Sequence[str] = (),
) -> list[Problem]:
    """One validated graph for each direction that a command asks for.

    `batch` and `layout` replace the line's own. The steps in `fuse`, such as "bias" and "relu", follow a forward pass.
    """
    words = next((text for _, text in find_commands(line.splitlines())), line).split()
    if not words:
        raise GraphError("the MIOpenDriver command is empty")
    return command_problems(Command(words), Changes(batch, layout, tuple(fuse)), handle)


def command_problems(command: Command, changes: Changes, handle: Handle | None) -> list[Problem]:
    return list(BUILDERS[command.base](DriverLine(command, changes, handle)))

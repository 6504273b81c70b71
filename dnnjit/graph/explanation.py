"""A plan, in words."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from dnnjit.runtime.plan import Plan


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"


def explain(title: str, plan: Plan, node_names: Sequence[str]) -> str:
    nodes, launches = _counted(len(node_names), "node", "nodes"), _counted(len(plan.steps), "launch", "launches")
    lines = [f"{title} on {plan.device.name}: {nodes} in {launches}, {plan.workspace_size:,} bytes of workspace"]
    for number, (at, steps) in enumerate(itertools.groupby(plan.steps, lambda step: step.group), 1):
        group = plan.recipe.groups[at]
        lines.append(f"group {number}: {', '.join(node_names[node] for node in group.nodes)}")
        if number > 1:
            lines.append(f"  split because {group.reason}")
        for step in steps:
            notes = f" [{', '.join(step.notes)}]" if step.notes else ""
            purpose = "kernel" if step.purpose == "main" else step.purpose
            lines.append(
                f"  {purpose} {step.name}: {step.schedule}; grid {' x '.join(map(str, plan.grid(step)))}{notes}"
            )
    used = {node for group in plan.recipe.groups for node in group.nodes}
    if dropped := [name for at, name in enumerate(node_names) if at not in used]:
        lines.append(f"needing no kernel: {', '.join(dropped)}")
    return "\n".join(lines)

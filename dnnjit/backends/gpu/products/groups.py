"""Finding a block's tile of a grouped product, from starts that only the device knows.

Group g's tiles take the *slots* from `start(g) // height + g` on. Those never reach the next group's, and the last ends
by `rows // height + groups`. So the grid needs no count from the device, and a block finds its group by bisection.
"""

from __future__ import annotations

from dnnjit.backends.gpu.scope import Scope
from dnnjit.ir.anchors import Contract, extent
from dnnjit.ir.binding import Binding
from dnnjit.ir.index import Index, Var, below, guard


def slots(anchor: Contract, height: int) -> Index:
    return extent(anchor.rows) // height + extent(anchor.batch)


def find_tile(head: Scope, anchor: Contract, height: int, slot: Var, batch: Binding, tile: Var) -> None:
    """Declare the block's group and its tile in that, or return if the slot is idle."""
    assert anchor.groups
    count, scope = extent(anchor.batch).const, Scope(head.source)
    start, end = map(batch.apply, anchor.groups)
    head.lines.append(f"{head.source.type_of(slot.index)} {tile.name};")
    own = scope.index(slot.index)
    if group := batch.position.as_var:
        head.lines.append(f"int {group.name} = 0;")
        body = scope.inner(probe := head.source.variable("probe", count))
        body.lines.append(f"return {body.index(start.substitute({group: probe.index}))};")
        scope.lines += ["const auto start_of = [&](int probe) {", *(f"    {line}" for line in body.lines), "};"]
        scope.lines.append(f"if ({own} < {count}) start_of({own});  // which checks it, even if no search comes by")
        is_passed = f"probe < {count} && start_of(probe) / {height} + probe <= {own}"
        leaps = [f"const int probe = {group.name} + leap;", f"if ({is_passed}) {group.name} = probe;"]
        scope.nest(f"for (int leap = {1 << (count - 1).bit_length() - 1}; leap; leap /= 2)", leaps)
    first = scope.index(start // height + batch.position)
    scope.lines.append(f"{tile.name} = {own} - ({first});")
    row = head.source.variable(tile.name, slot.extent).index * height + start
    inside = scope.guard(guard([below(row, end), below(row, extent(anchor.rows))])) or "true"
    scope.lines.append(f"if ({tile.name} < 0 || !({inside})) return;")
    head.lines += ["{  // the group whose tiles have this slot", *(f"    {line}" for line in scope.lines), "}"]

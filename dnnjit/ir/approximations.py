"""Cheaper forms of functions, for values that are rounded to 16 bits or fewer before anything else can see them.

They err by a few units in float32's last place, where a library's err by one. That is within what each operation is
allowed, and after the rounding it shows only in a result that lay almost halfway between two numbers.
"""

from __future__ import annotations

from dataclasses import replace

from dnnjit.ir import scalar
from dnnjit.ir.anchors import Kernel
from dnnjit.ir.scalar import FLOAT, Expr, Op

_FAST = {"erf": "fast_erf", "tanh": "fast_tanh"}


def with_fast_functions(kernel: Kernel) -> Kernel:
    if kernel.follower:
        kernel = replace(kernel, follower=with_fast_functions(kernel.follower))
    exprs = scalar.walk(expr for each in kernel.in_turn for expr in each.exprs)
    wanted = {expr for expr in exprs if _fast(expr) is not expr}
    if not wanted or not (wanted := wanted - _seen_unrounded(kernel)):
        return kernel
    # One that has another beneath it is rebuilt before it is met, and so waits for the next round.
    return with_fast_functions(kernel.rewritten(lambda expr: _fast(expr) if expr in wanted else expr))


def _seen_unrounded(kernel: Kernel) -> set[Expr]:
    """What reaches a wide store by some way on which it is never narrowed."""
    turns, seen = kernel.in_turn, set[Expr]()
    stack = [store.expr for each in turns for store in each.input_stores + each.stores if store.expr.dtype.bits > 16]
    while stack:
        if (expr := stack.pop()) not in seen and (expr.dtype.bits > 16 or expr.dtype is scalar.BOOLEAN):
            seen.add(expr)
            is_result = isinstance(expr, scalar.Register)
            stack += [operand for each in turns for operand in each.anchor.operands] if is_result else expr.args
    return seen


def _is(expr: Expr, name: str) -> bool:
    return isinstance(expr, Op) and expr.name == name


def _fast(expr: Expr) -> Expr:
    if not isinstance(expr, Op) or expr.dtype is not FLOAT:
        return expr
    if expr.name in _FAST:
        return scalar.apply(_FAST[expr.name], *expr.args)
    # A general exp or quotient gains little, since the hardware's forms need help at both ends of the range.
    if expr.name == "div" and _is(divisor := expr.args[1], "add"):
        for one, power in (divisor.args, divisor.args[::-1]):
            if one is scalar.const(1, FLOAT) and _is(power, "exp"):
                (x,) = power.args
                return expr.args[0] * scalar.apply("fast_sigmoid", x.args[0] if _is(x, "neg") else -x)
    return expr

"""What an operation's shape rule is given to work with.

A rule runs on plain integers to validate a graph. With dynamic shapes it runs again on symbols, which are integers
with an identity. A symbol that it passes on to a result is that result's size, and it says what else it relies on
through `Sizes`. Any number that it computes becomes a symbol of its own.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from dnnjit._errors import GraphError

Dims: TypeAlias = tuple[int, ...]


class Sizes:
    """Hears what a shape rule knows of sizes. Of plain integers there is nothing to remember."""

    def new(self, size: int) -> int:
        """A computed size that several tensors share."""
        return size

    def multiply_alike(self, a: Dims, b: Dims) -> None:
        """The two products are equal."""

    def fix(self, *sizes: int) -> None:
        """The lowering needs these as constants."""

    def prefer_fixed(self, *sizes: int) -> None:
        """Kernels are better with these as constants, which they are unless they have names."""

    def free(self, *sizes: int) -> None:
        """These count rows or tokens, so they vary even where they stand in the place of channels."""


@dataclass
class Shapes:
    """A node as its shape rule sees it. The rule completes `attrs`."""

    label: str
    inputs: list[Dims]  # () where an optional input is absent
    names: list[str]
    given: Dims | None  # the first output's dimensions, if the user set them
    attrs: dict[str, Any]
    sizes: Sizes = Sizes()  # noqa: RUF009

    def fail(self, message: str) -> NoReturn:
        raise GraphError(f"{self.label}: {message}")

    def show(self, at: int) -> str:
        return f"{self.names[at]} {list(self.inputs[at])}"

    def same(self, a: Dims, b: Dims) -> bool:
        """Whether they are equal. If so, they are known to be from now on."""
        for pair in zip(a, b) if a == b else ():
            self.sizes.multiply_alike(pair[:1], pair[1:])
        return a == b

    def broadcasts_to(self, dims: Dims, whole: Dims) -> bool:
        pairs = zip(aligned(dims, len(whole)), whole)
        return len(dims) <= len(whole) and all(dim == 1 or self.same((dim,), (size,)) for dim, size in pairs)

    def broadcast(self, *shapes: Dims) -> Dims | None:
        """NumPy's rule, or None if the shapes disagree."""
        rank = max(map(len, shapes))
        whole = tuple(map(max, zip(*(aligned(dims, rank) for dims in shapes))))
        return whole if all(self.broadcasts_to(dims, whole) for dims in shapes) else None

    def require_same(self, a: int, b: int) -> None:
        if not self.same(self.inputs[a], self.inputs[b]):
            self.fail(f"{self.show(a)} and {self.show(b)} must have the same dimensions")

    def require_scalar(self, at: int) -> None:
        if math.prod(self.inputs[at]) != 1:
            self.fail(f"{self.show(at)} must have one element")

    def require_parameter(self, at: int, of: int) -> None:
        """It has the data's rank or one element: a bare [K] would silently run along the width."""
        dims, data = self.inputs[at], self.inputs[of]
        if not self.broadcasts_to(dims, data) or (len(dims) != len(data) and math.prod(dims) != 1):
            self.fail(
                f"{self.show(at)} must have one element, or the rank of {self.show(of)} with each size equal or 1"
            )

    def axis(self, rank: int) -> int:
        axis = self.attrs.get("axis")
        if not isinstance(axis, int) or not -rank <= axis < rank:
            self.fail(f"axis {axis!r} does not exist in {rank} dimensions")
        self.attrs["axis"] = axis % rank
        return axis % rank

    def per_axis(self, key: str, count: int, least: int) -> Dims:
        """An attribute that is one number for every axis, or one for each."""
        given = self.attrs[key]
        numbers = (given,) * count if isinstance(given, int) else tuple(given)
        if len(numbers) != count or not all(least <= number < 2**31 for number in numbers):
            self.fail(f"{key} must be {count} numbers from {least} to 2^31, not {list(numbers)}")
        self.attrs[key] = numbers
        return numbers


def aligned(dims: Dims, rank: int) -> Dims:
    return (1,) * (rank - len(dims)) + dims

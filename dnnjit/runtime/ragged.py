"""What a variant pack may give a ragged tensor, whose array need only hold the tokens that exist."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from dnnjit._dtypes import DataType
from dnnjit.runtime.arrays import Array
from dnnjit.runtime.pack import Port, is_dense


class RaggedPort(Port):
    """It takes the declared layout, `[tokens, heads, features]` with the declared strides, or any dense array."""

    is_ragged = True
    _fitted: tuple[object, Port] | None = None  # the last layout, and what it gave

    def quick_address(self, given: Any) -> int:
        return 0

    def _remember(self, given: Any, array: Array) -> None:
        """An address alone does not say how much is there."""

    def _check_layout(self, array: Array) -> None:
        spec = self.spec
        is_bytes = array.dtype is DataType.UINT8 and len(array.dims) == 1
        if array.dims == spec.dims and array.strides[0] >= 0:  # The offsets take the place of the batch's stride.
            super()._check_layout(array._replace(strides=(spec.strides[0], *array.strides[1:])))
        elif not (array.dtype is spec.dtype or is_bytes):
            super()._check_layout(array)
        elif len(array.dims) == 3 and array.dims[1:] == (spec.dims[1], spec.dims[3]) and 0 not in array.dims:
            strides = [spec.strides[axis] for axis in (2, 1, 3)]
            if spec.dims[2] == 1:  # its own stride is arbitrary, and a token is a whole sample
                strides[0] = max(array.strides[0], 0)
            if any(dim > 1 and ours != theirs for dim, ours, theirs in zip(array.dims, strides, array.strides)):
                self.fail(
                    f"has the strides {strides} for its tokens, heads and features, "
                    f"but its array has {list(array.strides)}"
                )
        elif 0 not in array.dims and not is_dense(array):
            self.fail(
                f"is ragged, so its array must be {list(spec.dims)}, or [tokens, {spec.dims[1]}, {spec.dims[3]}], "
                f"or dense; it is {list(array.dims)} with the strides {list(array.strides)}"
            )

    def fitted(self, array: Array) -> Port:
        layout = None if array.owner is None else array[:3]
        if (last := self._fitted) is None or last[0] != layout:
            last = self._fitted = layout, self._fit(array)
        return last[1]

    def _fit(self, array: Array) -> Port:
        dims, strides = array.dims, array.strides
        if array.owner is None:  # Of a bare address, only the first element is sure to be the tensor's.
            dims, strides = (1,), (1,)
        elif 0 in dims or is_dense(array):
            count = math.prod(dims) * array.dtype.itemsize // self.spec.dtype.itemsize
            dims, strides = (min(count, self.capacity),), (1,)
        spec = replace(self.spec, dims=dims, strides=strides)
        port = Port(self.position, spec, self.label, self.device, self.misalignment + 1)
        port.is_ragged = True
        port.capacity = self.capacity if array.owner is None else min(port.capacity, self.capacity)
        return port

    def locate(self, given: Any, stream: int) -> Array:
        array = super().locate(given, stream)
        if array.owner is None and array.address & self.misalignment:
            self.fail(
                f"is ragged and its address is not aligned to {self.misalignment + 1} bytes, so it would be copied: "
                "give an array, whose size is known, or declare the alignment that it has"
            )
        return array

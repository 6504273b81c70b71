"""The bytes of a model and of its weights. Files are mapped, so that weights are read only as they are prepared."""

from __future__ import annotations

import math
import mmap
import os
import stat
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from dnnjit._errors import GraphError
from dnnjit.frontends.onnx.algebra.types import from_code

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # fields of ModelProto, GraphProto and TensorProto
_LEAST_MAPPED = 1024  # bytes
_LENGTH_DELIMITED = 2


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    number = 0
    for shift, byte in enumerate(data[at : at + 10]):
        number |= (byte & 127) << 7 * shift
        if byte < 128:
            return number, at + shift + 1
    raise DecodeError("it ends within a number")


def _without(data: memoryview, field: int) -> tuple[bytes, list[memoryview]]:
    """A protobuf message without one of its fields, and that field's contents, which are not copied."""
    kept, found, at, since = [], [], 0, 0
    while (start := at) < len(data):
        tag, at = _varint(data, at)
        if (kind := tag & 7) not in (0, 1, _LENGTH_DELIMITED, 5):
            raise DecodeError(f"byte {start:,} of a message starts no field")
        length, at = _varint(data, at) if kind in (0, _LENGTH_DELIMITED) else (8 if kind == 1 else 4, at)
        if (at := at + length * bool(kind)) > len(data):
            raise DecodeError(f"a part of {length:,} bytes lacks its last {at - len(data):,}")
        if (tag >> 3, kind) == (field, _LENGTH_DELIMITED):
            kept.append(data[since:start])
            found.append(data[at - length : at])
            since = at
    return b"".join([*kept, data[since:]]), found


class _File:
    def __init__(self, path: Path, what: str) -> None:
        try:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            weakref.finalize(self, os.close, self._descriptor)
            if not stat.S_ISREG((facts := os.fstat(self._descriptor)).st_mode):
                raise GraphError(f"{what} is not a file")
            self._map = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) if facts.st_size else None
        except OSError as error:
            raise GraphError(f"{what} cannot be read: {error.strerror}") from None
        self.data, self._what, self._state = memoryview(self._map or b""), what, (facts.st_size, facts.st_mtime_ns)

    def check_unchanged(self) -> None:
        if ((facts := os.fstat(self._descriptor)).st_size, facts.st_mtime_ns) != self._state:
            raise GraphError(f"{self._what} has been written to since the session was opened: open a new one")

    def release(self) -> None:
        if self._map:
            self._map.madvise(mmap.MADV_DONTNEED)


class Storage:
    def __init__(self, given: str | os.PathLike[str] | bytes) -> None:
        self._files: dict[Path, _File] = {}
        if isinstance(given, bytes):
            self._path, self.name, self._data = None, "the model", memoryview(given)
        else:
            self._path, self.name = Path(given).absolute(), f"the model {os.fspath(given)}"
            self._data = self._mapped(self._path, self.name)

    def _mapped(self, path: Path, what: str) -> memoryview:
        if path not in self._files:
            self._files[path] = _File(path, what)
        return self._files[path].data

    def check_unchanged(self) -> None:
        for file in self._files.values():
            file.check_unchanged()

    def release(self) -> None:
        """Give back the pages that have been read."""
        for file in self._files.values():
            file.release()

    def parsed(self) -> tuple[onnx.ModelProto, list[tuple[onnx.TensorProto, memoryview | None]]]:
        """The model without its graph's initializers, and each of those with its bytes."""
        try:
            rest, graphs = _without(self._data, _GRAPH)
            model, tensors = onnx.ModelProto.FromString(rest), []
            for graph in graphs:
                rest, initializers = _without(graph, _INITIALIZER)
                model.graph.MergeFromString(rest)
                tensors += list(self._tensors(initializers))
        except DecodeError as error:
            raise GraphError(f"{self.name} is truncated, or is not an ONNX file: {error}") from None
        if not graphs or not model.opset_import:
            lacked = "operator set" if graphs else "graph"
            raise GraphError(f"{self.name} is truncated, or is not an ONNX file: it has no {lacked}")
        return model, tensors

    @staticmethod
    def _tensors(messages: list[memoryview]) -> Iterator[tuple[onnx.TensorProto, memoryview | None]]:
        for message in messages:
            rest, raw = _without(message, _RAW_DATA) if len(message) > _LEAST_MAPPED else (bytes(message), [])
            yield onnx.TensorProto.FromString(rest), raw[-1] if raw else None

    def _external(self, tensor: onnx.TensorProto, nbytes: int) -> memoryview:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = fields.get("location", "")
        what = f"the weights file {location!r} of the tensor {tensor.name!r}"
        if self._path is None:
            raise GraphError(f"{what} cannot be found for a model that is given as bytes: give its path")
        if not isinstance(location, str) or not location or "\0" in location:
            raise GraphError(f"{what} is no path")
        # A model hub's cache makes both files links into one other folder.
        folders = os.path.realpath(self._path.parent), os.path.dirname(os.path.realpath(self._path))
        path = Path(os.path.realpath(self._path.parent / location))
        if (
            os.path.isabs(location)
            or ".." in Path(os.path.normpath(location)).parts
            or not any(map(path.is_relative_to, folders))
        ):
            raise GraphError(f"{what} is outside the model's folder")
        try:
            offset, length = int(fields.get("offset") or 0), int(fields.get("length") or nbytes)
        except ValueError:
            raise GraphError(f"{what} has an offset or a length that is no number") from None
        data = self._mapped(path, what)
        if min(offset, length) < 0 or offset + length > len(data):
            raise GraphError(f"{what} is truncated: it has {len(data):,} bytes, and {offset + length:,} are needed")
        return data[offset : offset + length]

    def array(self, tensor: onnx.TensorProto, raw: memoryview | None = None) -> NDArray[Any]:
        dtype, dims = from_code(tensor.data_type), tuple(tensor.dims)
        bits = {"int2": 2, "int4": 4}.get(dtype.name.removeprefix("u"), 8 * dtype.itemsize)
        nbytes = -(-math.prod(dims) * bits // 8)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raw = self._external(tensor, nbytes)
        try:
            if min(dims, default=0) < 0 or (raw is not None and len(raw) != nbytes):
                raise ValueError(f"it has {len(raw or tensor.raw_data):,} bytes")
            if raw is not None and bits >= 8:
                return np.frombuffer(raw, dtype).reshape(dims)
            if raw is not None:
                tensor = onnx.TensorProto(data_type=tensor.data_type, dims=dims, raw_data=bytes(raw))
            return onnx.numpy_helper.to_array(tensor)
        except ValueError as error:
            raise GraphError(
                f"the tensor {tensor.name!r} is not the {dtype} {list(dims)} that it says: {error}"
            ) from None

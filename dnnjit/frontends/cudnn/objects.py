"""cuDNN frontend's objects that exist apart from any graph: enumerations, kernel caches and device properties."""

from __future__ import annotations

import base64
import enum
import json

from dnnjit import cache
from dnnjit._errors import Error, GraphError
from dnnjit.graph.provider import Provider
from dnnjit.runtime.handle import open_device
from dnnjit.runtime.plan import Plan


class ReshapeMode(enum.Enum):
    VIEW_ONLY = "VIEW_ONLY"
    LOGICAL = "LOGICAL"


class ScalarType(enum.Enum):
    RUNTIME_PARAM = "RUNTIME_PARAM"
    COMPILE_TIME_CONST = "COMPILE_TIME_CONST"


class TensorReordering(enum.Enum):
    NONE = "NONE"
    INT8x32 = "INT8X32"
    F16x16 = "F16X16"
    F8_128x4 = "F8_128X4"


def _field(text: str, key: str) -> str:
    try:
        if isinstance(value := json.loads(text)[key], str):
            return value
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise GraphError(f"this is not what serialize gave: that is JSON with the key {key!r}")


class KernelCache:
    """The kernels of the graphs that were built with it. Like a bundle, its text holds machine code."""

    _KEY = "dnnjit.kernel_cache"

    def __init__(self) -> None:
        self._bundles: list[cache.Bundle] = []
        self._built: dict[object, tuple[Provider, Plan, bool]] = {}

    def _add(self, provider: Provider, plan: Plan, is_default: bool) -> None:
        key = provider.device, provider.family.key, tuple(plan.recipe.sources), is_default
        self._built[key] = provider, plan, is_default

    def serialize(self) -> str:
        entries = {key: data for bundle in self._bundles for key in bundle.keys if (data := bundle.get(key))}
        for provider, plan, is_default in list(self._built.values()):
            # A plan that one script chose must not become the default of the next.
            own = provider.entries_for_plan(plan)
            entries |= {key: data for key, data in own.items() if is_default or not key.startswith("plan/")}
        return json.dumps({self._KEY: base64.b64encode(cache.pack_bundle(entries)).decode()})

    def deserialize(self, text: str) -> None:
        if self._bundles or self._built:
            raise GraphError("only a new kernel cache can be deserialized into")
        encoded = _field(text, self._KEY)
        try:
            self._bundles.append(cache.Bundle(base64.b64decode(encoded), "the kernel cache"))
        except (Error, ValueError) as error:
            raise GraphError(f"the kernel cache is damaged: {error}") from error


class DeviceProperties:
    """A kind of device, for which graphs can be built on a machine that lacks it."""

    _KEY = "dnnjit.device"

    def __init__(self, device: int | str = -1) -> None:
        """From the number of a GPU (below 0, the current one), or from the text that `serialize` gave."""
        if isinstance(device, str):
            self._device = _field(device, self._KEY)
            return
        kind, _, _ = (found := open_device()).name.partition(":")
        if kind in ("hip", "cuda"):
            self._device = (open_device(f"{kind}:{device}") if device >= 0 else found).architecture.partition(":")[0]
        else:
            self._device = found.name

    def serialize(self) -> str:
        return json.dumps({self._KEY: self._device})

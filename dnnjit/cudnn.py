"""cuDNN frontend's Python interface: `import dnnjit.cudnn as cudnn`. docs/migration.md lists what differs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import dnnjit
from dnnjit import NotSupportedError as cudnnGraphNotSupportedError
from dnnjit import Tensor as tensor
from dnnjit import (
    attention_implementation,
    behavior_note,
    build_plan_policy,
    convolution_mode,
    create_handle,
    data_type,
    destroy_handle,
    diagonal_alignment,
    get_stream,
    heur_mode,
    moe_grouped_matmul_mode,
    norm_forward_phase,
    numerical_note,
    pointwise_mode,
    reduction_mode,
    set_stream,
)
from dnnjit.frontends.cudnn.graph import PyGraph as pygraph
from dnnjit.frontends.cudnn.objects import DeviceProperties as create_device_properties
from dnnjit.frontends.cudnn.objects import KernelCache as create_kernel_cache
from dnnjit.frontends.cudnn.objects import ReshapeMode as reshape_mode
from dnnjit.frontends.cudnn.objects import ScalarType as scalar_type
from dnnjit.frontends.cudnn.objects import TensorReordering as tensor_reordering
from dnnjit.frontends.cudnn.wrapper import GraphWrapper as Graph
from dnnjit.graph.engines import Knob as knob

__version__ = "1.23.0"  # the release of cuDNN frontend whose interface this follows

__all__ = [
    "Graph",
    "attention_implementation",
    "backend_version",
    "backend_version_string",
    "behavior_note",
    "build_plan_policy",
    "convolution_mode",
    "create_device_properties",
    "create_handle",
    "create_kernel_cache",
    "cudnnGraphNotSupportedError",
    "data_type",
    "destroy_handle",
    "diagonal_alignment",
    "get_stream",
    "graph",
    "graph_cache",
    "heur_mode",
    "jit",
    "knob",
    "knob_type",
    "moe_grouped_matmul_mode",
    "norm_forward_phase",
    "numerical_note",
    "pointwise_mode",
    "pygraph",
    "reduction_mode",
    "reshape_mode",
    "scalar_type",
    "set_stream",
    "tensor",
    "tensor_reordering",
]

_Function = Callable[..., Any]


class knob_type:
    """dnnjit's two knobs, under cuDNN's names too."""

    TILE = TILE_SIZE = KERNEL_CFG = dnnjit.knob_type.TILE
    SPLIT_K = SPLIT_K_SLC = dnnjit.knob_type.SPLIT_K


def backend_version() -> int:
    """The cuDNN release whose interface this follows. Scripts test it before they use an operation."""
    return 91200


def backend_version_string() -> str:
    return "9.12.0"


@contextlib.contextmanager
def graph(
    handle: dnnjit.Handle | None,
    name: str = "cudnn_graph",
    io_data_type: object = data_type.HALF,
    intermediate_data_type: object = data_type.FLOAT,
    compute_data_type: object = data_type.FLOAT,
) -> Iterator[tuple[pygraph, list[tensor]]]:
    yield pygraph(name, io_data_type, intermediate_data_type, compute_data_type, handle), []


def jit(heur_modes: Any = heur_mode.A, **_: object) -> Callable[[_Function], _Function]:
    """For a function that returns (graph, tensors): build the graph, and return (graph, uids). Not `dnnjit.jit`."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def building(*arguments: Any, **keywords: Any) -> tuple[pygraph, list[int]]:
            made, tensors = function(*arguments, **keywords)
            made.build(None if made._selected else heur_modes)
            return made, [each.get_uid() for each in tensors]

        return building

    return decorate


def graph_cache(key_fn: Callable[..., Hashable], maxsize: int = 256) -> Callable[[_Function], _Function]:
    """Remember a function's results under the key that `key_fn` makes of its arguments."""

    def decorate(function: _Function) -> _Function:
        cell: Callable[[Hashable], list[Any]] = functools.lru_cache(maxsize)(lambda key: [])

        @functools.wraps(function)
        def remembering(*arguments: Any, **keywords: Any) -> Any:
            if not (held := cell(key_fn(*arguments, **keywords))):
                held.append(function(*arguments, **keywords))
            return held[0]

        return remembering

    return decorate

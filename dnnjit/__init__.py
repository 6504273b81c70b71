"""A JIT compiler that fuses graphs of DNN operations into kernels for AMD GPUs, NVIDIA GPUs and CPUs."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if sys.platform != "linux":
    raise ImportError(
        f"dnnjit runs on Linux only, and this system is {sys.platform}. "
        "On Windows, use WSL 2; on macOS, a Linux container or virtual machine"
    )

from dnnjit._dtypes import DataType as data_type
from dnnjit._errors import CompileError, DeviceError, Error, GraphError, NotSupportedError
from dnnjit._nibbles import pack_nibbles, unpack_nibbles
from dnnjit.cache import cache_info
from dnnjit.graph.enums import BehaviorNote as behavior_note
from dnnjit.graph.enums import BuildPlanPolicy as build_plan_policy
from dnnjit.graph.enums import HeurMode as heur_mode
from dnnjit.graph.enums import KnobType as knob_type
from dnnjit.graph.enums import NumericalNote as numerical_note
from dnnjit.graph.graph import Graph
from dnnjit.graph.tensor import Tensor
from dnnjit.operations.attention.arguments import AttentionImplementation as attention_implementation
from dnnjit.operations.attention.arguments import DiagonalAlignment as diagonal_alignment
from dnnjit.operations.attention.entries import Attention as _Attention
from dnnjit.operations.experts import MoeMode as moe_grouped_matmul_mode
from dnnjit.operations.normalization import NormForwardPhase as norm_forward_phase
from dnnjit.operations.pointwise import PointwiseMode as pointwise_mode
from dnnjit.operations.reduction import ReductionMode as reduction_mode
from dnnjit.operations.windowed.convolution import ConvolutionMode as convolution_mode
from dnnjit.operations.windowed.pooling import PaddingMode as padding_mode
from dnnjit.operations.windowed.pooling import ResampleMode as resample_mode
from dnnjit.runtime.buffer import Buffer
from dnnjit.runtime.handle import Handle, create_handle, destroy_handle, get_stream, set_stream, synchronize

if TYPE_CHECKING:
    from dnnjit.frontends.jit.differentiation import grad, value_and_grad
    from dnnjit.frontends.jit.function import jit
    from dnnjit.operations import Operations
    from dnnjit.profiling.report import profile

    ops: Operations[Any]  # a module, whose functions take what these methods do

__version__ = "0.1.0"

__all__ = [
    "Buffer",
    "CompileError",
    "DeviceError",
    "Error",
    "Graph",
    "GraphError",
    "Handle",
    "NotSupportedError",
    "Tensor",
    "attention_implementation",
    "behavior_note",
    "build_plan_policy",
    "cache_info",
    "convolution_mode",
    "create_handle",
    "data_type",
    "destroy_handle",
    "diagonal_alignment",
    "get_stream",
    "grad",
    "heur_mode",
    "jit",
    "knob_type",
    "moe_grouped_matmul_mode",
    "norm_forward_phase",
    "numerical_note",
    "ops",
    "pack_nibbles",
    "padding_mode",
    "pointwise_mode",
    "profile",
    "reduction_mode",
    "resample_mode",
    "set_stream",
    "synchronize",
    "unpack_nibbles",
    "value_and_grad",
]


def _trace_scores(*arguments: Any) -> Any:
    return importlib.import_module("dnnjit.frontends.jit.tracing").trace_scores(*arguments)


_Attention._trace = staticmethod(_trace_scores)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """What not every program needs is imported at its first use."""
        if name == "jit":
            return importlib.import_module("dnnjit.frontends.jit.function").jit
        if name in ("grad", "value_and_grad"):
            return getattr(importlib.import_module("dnnjit.frontends.jit.differentiation"), name)
        if name == "profile":
            return importlib.import_module("dnnjit.profiling.report").profile
        if name in ("ops", "hipdnn", "cudnn"):
            return importlib.import_module(f"dnnjit.{name}")
        raise AttributeError(f"module 'dnnjit' has no attribute {name!r}")

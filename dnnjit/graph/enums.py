"""The choices that a graph's lifecycle takes."""

import enum

from dnnjit.operations.arguments import Named
from dnnjit.operations.normalization import NormForwardPhase  # noqa: F401
from dnnjit.operations.pointwise import PointwiseMode  # noqa: F401
from dnnjit.operations.reduction import ReductionMode  # noqa: F401

# Pickles from the first release look for these here.
from dnnjit.operations.windowed.convolution import ConvolutionMode  # noqa: F401
from dnnjit.operations.windowed.pooling import PaddingMode, ResampleMode  # noqa: F401


class HeurMode(Named):
    A = enum.auto()
    B = enum.auto()
    FALLBACK = enum.auto()
    OPENSOURCE = enum.auto()


class BuildPlanPolicy(Named):
    HEURISTICS_CHOICE = enum.auto()
    ALL = enum.auto()


class NumericalNote(Named):
    TENSOR_CORE = enum.auto()
    FLUSHES_SUBNORMALS = enum.auto()
    WINOGRAD = enum.auto()
    # Plans have only the note WINOGRAD, so deselecting either of these deselects that.
    WINOGRAD_TILE_4x4 = enum.auto()
    WINOGRAD_TILE_6x6 = enum.auto()
    # Of these, plans have only REDUCED_PRECISION_REDUCTION, so deselecting any other is always satisfied.
    DOWN_CONVERT_INPUTS = enum.auto()
    REDUCED_PRECISION_REDUCTION = enum.auto()
    FFT = enum.auto()
    NONDETERMINISTIC = enum.auto()
    WINOGRAD_TILE_13x13 = enum.auto()
    STRICT_NAN_PROP = enum.auto()


class BehaviorNote(Named):
    RUNTIME_COMPILATION = enum.auto()
    # No dnnjit plan has these.
    REQUIRES_FILTER_INT8x32_REORDER = enum.auto()
    REQUIRES_BIAS_INT8x32_REORDER = enum.auto()
    SUPPORTS_CUDA_GRAPH_NATIVE_API = enum.auto()
    CUBLASLT_DEPENDENCY = enum.auto()


class KnobType(Named):
    TILE = enum.auto()
    SPLIT_K = enum.auto()

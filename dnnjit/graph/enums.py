"""The choices that the graph API takes."""

import enum


class _Named(enum.Enum):
    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[str]) -> str:
        return name


class HeurMode(_Named):
    A = enum.auto()
    B = enum.auto()
    FALLBACK = enum.auto()
    OPENSOURCE = enum.auto()


class BuildPlanPolicy(_Named):
    HEURISTICS_CHOICE = enum.auto()
    ALL = enum.auto()


class ConvolutionMode(_Named):
    CROSS_CORRELATION = enum.auto()
    CONVOLUTION = enum.auto()


class NormForwardPhase(_Named):
    INFERENCE = enum.auto()
    TRAINING = enum.auto()


class ResampleMode(_Named):
    MAXPOOL = enum.auto()
    AVGPOOL_EXCLUDE_PADDING = enum.auto()
    AVGPOOL_INCLUDE_PADDING = enum.auto()


class PaddingMode(_Named):
    NOT_SET = enum.auto()
    NEG_INF_PAD = enum.auto()
    ZERO_PAD = enum.auto()
    EDGE_VAL_PAD = enum.auto()


class NumericalNote(_Named):
    TENSOR_CORE = enum.auto()
    FLUSHES_SUBNORMALS = enum.auto()
    WINOGRAD = enum.auto()
    # No dnnjit plan has these, so deselecting them is always satisfied.
    DOWN_CONVERT_INPUTS = enum.auto()
    REDUCED_PRECISION_REDUCTION = enum.auto()
    FFT = enum.auto()
    NONDETERMINISTIC = enum.auto()
    WINOGRAD_TILE_4x4 = enum.auto()
    WINOGRAD_TILE_6x6 = enum.auto()
    WINOGRAD_TILE_13x13 = enum.auto()
    STRICT_NAN_PROP = enum.auto()


class BehaviorNote(_Named):
    RUNTIME_COMPILATION = enum.auto()
    # No dnnjit plan has these.
    REQUIRES_FILTER_INT8x32_REORDER = enum.auto()
    REQUIRES_BIAS_INT8x32_REORDER = enum.auto()
    SUPPORTS_CUDA_GRAPH_NATIVE_API = enum.auto()
    CUBLASLT_DEPENDENCY = enum.auto()


class KnobType(_Named):
    TILE = enum.auto()
    SPLIT_K = enum.auto()


class ReductionMode(_Named):
    ADD = enum.auto()
    MUL = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()
    AMAX = enum.auto()
    AVG = enum.auto()
    NORM1 = enum.auto()
    NORM2 = enum.auto()
    MUL_NO_ZEROS = enum.auto()


class PointwiseMode(_Named):
    ABS = enum.auto()
    ADD = enum.auto()
    ADD_SQUARE = enum.auto()
    BINARY_SELECT = enum.auto()
    CEIL = enum.auto()
    CMP_EQ = enum.auto()
    CMP_GE = enum.auto()
    CMP_GT = enum.auto()
    CMP_LE = enum.auto()
    CMP_LT = enum.auto()
    CMP_NEQ = enum.auto()
    COS = enum.auto()
    DIV = enum.auto()
    ELU_BWD = enum.auto()
    ELU_FWD = enum.auto()
    ERF = enum.auto()
    EXP = enum.auto()
    FLOOR = enum.auto()
    GELU_APPROX_TANH_BWD = enum.auto()
    GELU_APPROX_TANH_FWD = enum.auto()
    GELU_BWD = enum.auto()
    GELU_FWD = enum.auto()
    GEN_INDEX = enum.auto()
    HARDSIGMOID_BWD = enum.auto()
    HARDSIGMOID_FWD = enum.auto()
    HARDSWISH_BWD = enum.auto()
    HARDSWISH_FWD = enum.auto()
    IDENTITY = enum.auto()
    LOG = enum.auto()
    LOGICAL_AND = enum.auto()
    LOGICAL_NOT = enum.auto()
    LOGICAL_OR = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    MOD = enum.auto()
    MUL = enum.auto()
    NEG = enum.auto()
    POW = enum.auto()
    RECIPROCAL = enum.auto()
    RELU_BWD = enum.auto()
    RELU_FWD = enum.auto()
    RSQRT = enum.auto()
    SIGMOID_BWD = enum.auto()
    SIGMOID_FWD = enum.auto()
    SIN = enum.auto()
    SOFTPLUS_BWD = enum.auto()
    SOFTPLUS_FWD = enum.auto()
    SQRT = enum.auto()
    SUB = enum.auto()
    SWISH_BWD = enum.auto()
    SWISH_FWD = enum.auto()
    TAN = enum.auto()
    TANH_BWD = enum.auto()
    TANH_FWD = enum.auto()

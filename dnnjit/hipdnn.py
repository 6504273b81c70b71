"""hipDNN's Python interface: `import dnnjit.hipdnn as hipdnn`. docs/migration.md lists what differs."""

from dnnjit import attention_implementation as AttentionImplementation
from dnnjit import behavior_note as BehaviorNote
from dnnjit import build_plan_policy as BuildPlanPolicy
from dnnjit import convolution_mode as ConvolutionMode
from dnnjit import data_type as DataType
from dnnjit import destroy_handle, get_stream, set_stream
from dnnjit import diagonal_alignment as DiagonalAlignment
from dnnjit import heur_mode as HeuristicMode
from dnnjit import moe_grouped_matmul_mode as MoeGroupedMatmulMode
from dnnjit import norm_forward_phase as NormFwdPhase
from dnnjit import padding_mode as PaddingMode
from dnnjit import pointwise_mode as PointwiseMode
from dnnjit import reduction_mode as ReductionMode
from dnnjit import resample_mode as ResampleMode
from dnnjit.frontends.hipdnn.attributes import (
    BatchnormAttributes,
    BatchnormBackwardAttributes,
    BatchnormInferenceAttributes,
    BatchnormInferenceAttributesVarianceExt,
    BlockScaleDequantizeAttributes,
    BlockScaleQuantizeAttributes,
    ConvDgradAttributes,
    ConvFpropAttributes,
    ConvWgradAttributes,
    LayernormAttributes,
    LayernormBackwardAttributes,
    MatmulAttributes,
    MoeGroupedMatmulAttributes,
    PointwiseAttributes,
    ReductionAttributes,
    ResampleBwdAttributes,
    ResampleFwdAttributes,
    RMSNormAttributes,
    RMSNormBackwardAttributes,
    SdpaAttributes,
    SdpaBackwardAttributes,
)
from dnnjit.frontends.hipdnn.graph import HipdnnGraph as Graph
from dnnjit.frontends.hipdnn.objects import (
    DeviceBuffer,
    Error,
    ErrorCode,
    Handle,
    Knob,
    KnobSetting,
    Tensor,
    create_handle,
)

ConvolutionFpropAttributes = ConvFpropAttributes
ConvolutionDgradAttributes = ConvDgradAttributes
ConvolutionWgradAttributes = ConvWgradAttributes

__all__ = [
    "AttentionImplementation",
    "BatchnormAttributes",
    "BatchnormBackwardAttributes",
    "BatchnormInferenceAttributes",
    "BatchnormInferenceAttributesVarianceExt",
    "BehaviorNote",
    "BlockScaleDequantizeAttributes",
    "BlockScaleQuantizeAttributes",
    "BuildPlanPolicy",
    "ConvDgradAttributes",
    "ConvFpropAttributes",
    "ConvWgradAttributes",
    "ConvolutionDgradAttributes",
    "ConvolutionFpropAttributes",
    "ConvolutionMode",
    "ConvolutionWgradAttributes",
    "DataType",
    "DeviceBuffer",
    "DiagonalAlignment",
    "Error",
    "ErrorCode",
    "Graph",
    "Handle",
    "HeuristicMode",
    "Knob",
    "KnobSetting",
    "LayernormAttributes",
    "LayernormBackwardAttributes",
    "MatmulAttributes",
    "MoeGroupedMatmulAttributes",
    "MoeGroupedMatmulMode",
    "NormFwdPhase",
    "PaddingMode",
    "PointwiseAttributes",
    "PointwiseMode",
    "RMSNormAttributes",
    "RMSNormBackwardAttributes",
    "ReductionAttributes",
    "ReductionMode",
    "ResampleBwdAttributes",
    "ResampleFwdAttributes",
    "ResampleMode",
    "SdpaAttributes",
    "SdpaBackwardAttributes",
    "Tensor",
    "create_handle",
    "destroy_handle",
    "get_stream",
    "set_stream",
]

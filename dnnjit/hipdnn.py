"""hipDNN's Python interface: `import dnnjit.hipdnn as hipdnn`. docs/migration.md lists what differs."""

import dnnjit as _dnnjit
from dnnjit import destroy_handle as destroy_handle
from dnnjit import get_stream as get_stream
from dnnjit import set_stream as set_stream
from dnnjit.frontends.hipdnn import graph as _graph
from dnnjit.frontends.hipdnn.attributes import BatchnormAttributes as BatchnormAttributes
from dnnjit.frontends.hipdnn.attributes import BatchnormBackwardAttributes as BatchnormBackwardAttributes
from dnnjit.frontends.hipdnn.attributes import BatchnormInferenceAttributes as BatchnormInferenceAttributes
from dnnjit.frontends.hipdnn.attributes import (
    BatchnormInferenceAttributesVarianceExt as BatchnormInferenceAttributesVarianceExt,
)
from dnnjit.frontends.hipdnn.attributes import ConvDgradAttributes as ConvDgradAttributes
from dnnjit.frontends.hipdnn.attributes import ConvFpropAttributes as ConvFpropAttributes
from dnnjit.frontends.hipdnn.attributes import ConvWgradAttributes as ConvWgradAttributes
from dnnjit.frontends.hipdnn.attributes import LayernormAttributes as LayernormAttributes
from dnnjit.frontends.hipdnn.attributes import LayernormBackwardAttributes as LayernormBackwardAttributes
from dnnjit.frontends.hipdnn.attributes import MatmulAttributes as MatmulAttributes
from dnnjit.frontends.hipdnn.attributes import PointwiseAttributes as PointwiseAttributes
from dnnjit.frontends.hipdnn.attributes import ReductionAttributes as ReductionAttributes
from dnnjit.frontends.hipdnn.attributes import ResampleBwdAttributes as ResampleBwdAttributes
from dnnjit.frontends.hipdnn.attributes import ResampleFwdAttributes as ResampleFwdAttributes
from dnnjit.frontends.hipdnn.attributes import RMSNormAttributes as RMSNormAttributes
from dnnjit.frontends.hipdnn.attributes import RMSNormBackwardAttributes as RMSNormBackwardAttributes
from dnnjit.frontends.hipdnn.objects import DeviceBuffer as DeviceBuffer
from dnnjit.frontends.hipdnn.objects import Error as Error
from dnnjit.frontends.hipdnn.objects import ErrorCode as ErrorCode
from dnnjit.frontends.hipdnn.objects import Handle as Handle
from dnnjit.frontends.hipdnn.objects import Knob as Knob
from dnnjit.frontends.hipdnn.objects import KnobSetting as KnobSetting
from dnnjit.frontends.hipdnn.objects import Tensor as Tensor
from dnnjit.frontends.hipdnn.objects import create_handle as create_handle

BehaviorNote = _dnnjit.behavior_note
BuildPlanPolicy = _dnnjit.build_plan_policy
ConvolutionMode = _dnnjit.convolution_mode
DataType = _dnnjit.data_type
HeuristicMode = _dnnjit.heur_mode
NormFwdPhase = _dnnjit.norm_forward_phase
PaddingMode = _dnnjit.padding_mode
PointwiseMode = _dnnjit.pointwise_mode
ReductionMode = _dnnjit.reduction_mode
ResampleMode = _dnnjit.resample_mode
Graph = _graph.HipdnnGraph
ConvolutionFpropAttributes = ConvFpropAttributes
ConvolutionDgradAttributes = ConvDgradAttributes
ConvolutionWgradAttributes = ConvWgradAttributes

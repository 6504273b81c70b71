"""The interface of `onnx.backend`, which ONNX's own tests use."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from dnnjit._errors import DeviceError, GraphError, NotSupportedError
from dnnjit.frontends.onnx.files.model import Model
from dnnjit.frontends.onnx.session import InferenceSession
from dnnjit.frontends.onnx.translation import check_operators
from dnnjit.runtime.handle import create_handle


def _device(name: str) -> str:
    """ONNX's "CPU" and "CUDA:1" are dnnjit's names in capitals."""
    return name.lower()


class Prepared(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The inputs are a map from names to arrays, a list in the model's order, or one array."""
        if not isinstance(inputs, Mapping):
            names = [port.name for port in self.session.get_inputs()]
            if len(given := inputs if isinstance(inputs, list | tuple) else [inputs]) != len(names):
                raise GraphError(f"the model has {len(names)} inputs, but was given {len(given)}")
            inputs = dict(zip(names, given))
        outputs = base.namedtupledict("Outputs", [port.name for port in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            check_operators(Model(model.SerializeToString()))
        except NotSupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        return Prepared(InferenceSession(model.SerializeToString(), device=_device(device)))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        helper = onnx.helper
        feed = dict(inputs if isinstance(inputs, Mapping) else zip(filter(None, node.input), map(np.asarray, inputs)))
        ports = [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in feed.items()
        ]
        graph = helper.make_graph(
            [node], "node", ports, [helper.make_empty_tensor_value_info(x) for x in node.output if x]
        )
        version = kwargs.get("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        return cls.prepare(
            helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)]), device
        ).run(feed)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            return create_handle(_device(device)).device.can_execute
        except (DeviceError, GraphError):
            return False

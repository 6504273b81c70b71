"""Running ONNX models, through ONNX Runtime's interface or through `onnx.backend`'s."""

import importlib.util

if importlib.util.find_spec("onnx") is None:
    raise ImportError("ONNX models need the onnx package: pip install 'dnnjit[onnx]'")

from dnnjit.frontends.onnx.backend import Backend as backend
from dnnjit.frontends.onnx.session import InferenceSession

__all__ = ["InferenceSession", "backend"]

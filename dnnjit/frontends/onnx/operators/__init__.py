"""A rule for each ONNX operator that dnnjit has. Importing a file enters its rules in the table."""

from dnnjit.frontends.onnx.operators import (  # noqa: F401
    attention,
    control,
    elementwise,
    fused,
    indexing,
    layers,
    movement,
    quantised,
    recurrent,
    reductions,
    sampling,
    windows,
)
from dnnjit.frontends.onnx.operators.table import RULES

__all__ = ["RULES"]

"""The backend behind `torch.compile(model, backend="dnnjit")`."""

from dnnjit.frontends.torch.backend import backend
from dnnjit.frontends.torch.options import FallbackWarning

__all__ = ["FallbackWarning", "backend"]

"""The table of operations. Each is one entry, which docs/architecture.md describes."""

from dnnjit.operations.attention.entries import Attention
from dnnjit.operations.dropout import Dropout
from dnnjit.operations.entry import OPERATIONS, T
from dnnjit.operations.experts import Experts
from dnnjit.operations.indexing.edges import Edges
from dnnjit.operations.indexing.ordering import Ordering
from dnnjit.operations.indexing.resizing import Resizing
from dnnjit.operations.indexing.selections import Selections
from dnnjit.operations.matmul import Products
from dnnjit.operations.normalization import Normalizations
from dnnjit.operations.pointwise import Pointwise
from dnnjit.operations.prelu import Prelu
from dnnjit.operations.quantising.blocks import Blocks
from dnnjit.operations.quantising.words import Words
from dnnjit.operations.reduction import Reductions
from dnnjit.operations.softmax import Softmax
from dnnjit.operations.views import Views
from dnnjit.operations.windowed.convolution import Convolutions
from dnnjit.operations.windowed.pooling import Pooling

__all__ = ["OPERATIONS", "OPERATION_NAMES", "Operations"]


class Operations(
    Attention[T],
    Blocks[T],
    Convolutions[T],
    Dropout[T],
    Edges[T],
    Experts[T],
    Products[T],
    Normalizations[T],
    Ordering[T],
    Pointwise[T],
    Pooling[T],
    Prelu[T],
    Reductions[T],
    Resizing[T],
    Selections[T],
    Softmax[T],
    Views[T],
    Words[T],
):
    """Every operation as a method. docs/operations.md says what each computes."""


OPERATION_NAMES = tuple(name for name in dir(Operations) if not name.startswith("_"))

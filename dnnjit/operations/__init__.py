"""The table of operations: for each, its shape rule, its lowering, and how its sizes are related."""

from dnnjit.operations import convolution, matmul, normalization, pointwise, pooling, reduction, views
from dnnjit.operations.base import Operation

OPERATIONS: dict[str, Operation] = {
    name: operation
    for module in (convolution, matmul, normalization, pointwise, pooling, reduction, views)
    for name, operation in module.OPERATIONS.items()
}

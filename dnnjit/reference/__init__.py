"""Every operation in float64 NumPy, with a bound on how far a correct implementation may be from each result.

    expected = evaluate(spec, {0: x, 1: w})
    result = compare(y, expected[2])
    assert result.ok, result

It shares only the graph's description with the compiler, so that the two are unlikely to make the same mistake.
"""

from dnnjit.reference._compare import Comparison, Estimate, compare
from dnnjit.reference._evaluate import evaluate

__all__ = ["Comparison", "Estimate", "compare", "evaluate"]

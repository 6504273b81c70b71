"""The node tests that come with the `onnx` package, and what becomes of each."""

import functools
import importlib
import pkgutil
import re
import warnings

import numpy as np
import onnx
from onnx.backend.test.case import node as suite
from onnx.backend.test.runner import Runner

from dnnjit import NotSupportedError
from dnnjit.onnx import backend

MODULES = [x.name for x in pkgutil.walk_packages(suite.__path__, f"{suite.__name__}.") if not x.ispkg]
MODULES = [name.removeprefix(f"{suite.__name__}.") for name in MODULES]
PASSED, UNMATCHED = "passed", "right, but not what the test expects"


@functools.cache
def cases_of(module):
    """Importing a module makes its cases. All of them together take seconds, which the quick run saves."""
    before = len(suite._NodeTestCases)
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{suite.__name__}.{module}")
    return {case.name: case for case in suite._NodeTestCases[before:]}


def _nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def is_counted(case):
    """Whether it is on numeric tensors: no strings, sequences, optionals, encoded images or training."""
    graph = case.model.graph
    types = {port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)}
    return not (
        types & {onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING}
        or any(re.search("Optional|ImageDecoder|training", f"{x.domain}.{x.op_type}") for x in _nodes(graph))
        or case.name.startswith("test_training_")
    )


def _array(given):
    return onnx.numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else given


def _is_right_in_spite_of_it(name, result, expected):
    """Some tests expect NumPy's random numbers, and some the rounding errors of its float32 FFT."""
    if name.startswith("test_bernoulli"):
        return np.isin(result, (0, 1)).all()
    return name.startswith("test_dft") and np.abs(result - expected).max() <= 2**-22 * np.abs(expected).max()


@functools.cache
def outcome(module, name, device="cpu"):
    """PASSED, UNMATCHED, or the words of a refusal. A wrong result or another error is raised."""
    case = cases_of(module)[name]
    try:
        prepared = backend.prepare(case.model, device)
        for inputs, expected in case.data_sets:
            results, expected = prepared.run(list(map(_array, inputs))), [np.asarray(_array(x)) for x in expected]
            assert [(x.dtype, x.shape) for x in results] == [(x.dtype, x.shape) for x in expected]
            try:
                Runner.assert_similar_outputs(expected, results, case.rtol, case.atol)
            except AssertionError:
                if not _is_right_in_spite_of_it(name, results[0], expected[0]):
                    raise
                return UNMATCHED
    except NotSupportedError as refusal:
        return str(refusal)
    except Exception as error:
        error.add_note(f"in {name}")
        raise
    return PASSED

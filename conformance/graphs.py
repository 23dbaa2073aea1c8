"""Makes the graph of a case whose `value` is written with operators."""

import numpy as np

from conformance.runner import array
from refcomp import Graph, ops, te
from refcomp.spec.dtypes import as_dtype


def _tensor(name, given, random):
    """An array and its placeholder. A text such as "float16 3 n=4" is drawn, and there `n` is a size parameter.

    Integers come from their whole range, and floats from -1 to 1.
    """
    if not isinstance(given, str):
        return (values := array(given)), te.placeholder(values.shape, values.dtype, name)
    dtype, *extents = given.split()
    dtype, sides = as_dtype(dtype), [extent.rpartition("=") for extent in extents]
    shape = tuple(int(length) for *_, length in sides)
    if dtype.is_float:
        values = np.asarray(random.uniform(-1, 1, shape)).astype(dtype.numpy)
    else:
        values = random.integers(dtype.lowest, dtype.highest, shape, dtype.numpy, endpoint=True)
    return values, te.placeholder([te.var(size, bound=32) if size else int(n) for size, _, n in sides], dtype, name)


def graph_of(case):
    """The graph, and the arrays of its inputs and of its constants, each by name."""
    random = np.random.default_rng(0)
    inputs = {name: _tensor(name, given, random) for name, given in case.get("inputs", {}).items()}
    constants = {name: _tensor(name, given, random)[0] for name, given in case.get("constants", {}).items()}
    placeholders = {name: placeholder for name, (_, placeholder) in inputs.items()}
    names = {name: getattr(ops, name) for name in ops.__all__} | {"te": te} | placeholders
    names |= {name: ops.constant(values) for name, values in constants.items()}
    graph = Graph.of(placeholders, eval(case["value"], names), aliases=case.get("aliases"))
    return graph, {name: values for name, (values, _) in inputs.items()}, constants

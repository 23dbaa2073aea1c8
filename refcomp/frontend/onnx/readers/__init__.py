"""How each ONNX operator is said in refcomp's operators. One that is not here is read through its function body.

A reader takes the scope, the node's inputs and its attributes. A parameter serves as both where an attribute became
an input in a later opset. It has its operator's name, and returns one value or a tuple of them.
"""

from inspect import getmembers, isfunction
from types import MappingProxyType

from refcomp.frontend.onnx.readers import (
    arithmetic,
    attention,
    networks,
    quantized,
    random,
    selection,
    sequences,
    shapes,
    signals,
)

_ALL = arithmetic, attention, networks, quantized, random, selection, sequences, shapes, signals
READERS = MappingProxyType(
    {name: f for module in _ALL for name, f in getmembers(module, isfunction) if name[0].isupper()}
)

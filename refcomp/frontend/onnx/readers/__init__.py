"""How each ONNX operator is said in refcomp's operators. One that is not here is read through its function body.

A reader takes the scope, the node's inputs and its attributes. A parameter serves as both where an attribute became
an input in a later opset. A reader returns one value, or a tuple of them; a list is an ONNX sequence.
"""

from types import MappingProxyType

from refcomp.frontend.onnx.readers import (
    arithmetic,
    attention,
    conversions,
    losses,
    networks,
    quantized,
    selection,
    sequences,
    shapes,
    signals,
)

_MODULES = arithmetic, attention, conversions, losses, networks, quantized, selection, sequences, shapes, signals
READERS = MappingProxyType(
    {
        name: reader
        for module in _MODULES
        for name, reader in vars(module).items()
        if name[0].isupper() and getattr(reader, "__module__", None) == module.__name__
    }
)

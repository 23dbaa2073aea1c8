"""Readers of onnxruntime's own operators, which its optimisers and quantisers write.

The onnx package has no schemas for these, so a reader's signature serves as one: its positional parameters are the
inputs, and its keyword-only ones the attributes. A node with any other is refused when the model is loaded.
"""

from inspect import getmembers, isfunction
from types import MappingProxyType

from refcomp.frontend.onnx.readers.microsoft import attention, blocks, fused, grouped, norms, ordered, qlinear

_IN_DEFAULT_DOMAIN = "LayerNormalization", "SimplifiedLayerNormalization", "MemcpyFromHost", "MemcpyToHost"
READERS = MappingProxyType(
    {
        name if name in _IN_DEFAULT_DOMAIN else f"com.microsoft.{name}": reader
        for module in (attention, blocks, fused, grouped, norms, ordered, qlinear)
        for name, reader in getmembers(module, isfunction)
        if name[0].isupper()
    }
)

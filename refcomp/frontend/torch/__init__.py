"""The reader of torch's graphs of Core ATen operators.

`fx.py` turns an FX graph into plain records, `reading.py` runs those through the `readers`, and `model.py` settles
what the operators ask about sizes. Only the first step needs torch, which is imported with the first of these names.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from refcomp.support.locks import lazy_import

if TYPE_CHECKING:
    from refcomp.frontend.torch.interface import decompositions, from_exported_program, number_argument, read, refusal

__all__ = ["decompositions", "from_exported_program", "number_argument", "read", "refusal"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with lazy_import():
        return getattr(import_module(f"{__name__}.interface"), name)

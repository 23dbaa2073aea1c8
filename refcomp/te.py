"""Tensor expressions: `from refcomp import te`. See docs/reference/operators.md."""

from refcomp.ops.te import *  # noqa: F403
from refcomp.ops.te import PUBLIC_NAMES

__all__ = list(PUBLIC_NAMES)
__dir__ = __all__.copy

"""The floating-point environment of C's fenv.h: a thread's rounding mode, and whether it flushes subnormals to zero."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_LIBM = ctypes.PyDLL(None)  # which keeps the GIL through these short calls
_FE_DFL_ENV = ctypes.c_void_p(
    -1 if sys.platform == "linux" else ctypes.addressof(ctypes.c_char.in_dll(_LIBM, "_FE_DFL_ENV"))
)
_Environment = ctypes.c_uint64 * 8  # room for any processor's fenv_t

ROUNDING_AT_IMPORT: int = _LIBM.fegetround()
"""Python reads the literals of refcomp's own source in this mode, unless it finds them compiled."""


@contextmanager
def default_floats() -> Iterator[None]:
    """Round to nearest and keep subnormals, and then restore the caller's modes. It is also a decorator.

    Python and NumPy compute in whatever mode the thread has, and `torch.set_flush_denormal`, or merely loading a
    library that was linked with -ffast-math, changes that.
    """
    _LIBM.fegetenv(saved := _Environment())
    try:
        _LIBM.fesetenv(_FE_DFL_ENV)
        yield
    finally:
        _LIBM.fesetenv(saved)

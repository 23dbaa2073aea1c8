"""GPU targets: their spellings, their limits, and the card that is present."""

from __future__ import annotations

import ctypes
import re
import warnings
from dataclasses import dataclass, replace
from functools import cache
from types import ModuleType

from refcomp.spec.backend import Target
from refcomp.support.errors import TargetError
from refcomp.support.extras import lacking

MAX_THREADS = 1024
MAX_EXTENTS = {
    **{"threadIdx.x": 1024, "threadIdx.y": 1024, "threadIdx.z": 64},
    **{"blockIdx.x": 2**31 - 1, "blockIdx.y": 65535, "blockIdx.z": 65535},
}
ARGUMENT_ALIGNMENT = 32
"""What kernels assume of every global buffer's address. The runtime copies an argument that lacks it."""
THIN_ROWS = 32
"""Up to so many rows, a product with a matrix of packed or 32-bit weights is not worth tiles."""

_SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
_PROCESSORS = {75: 40, 80: 108, 86: 82, 87: 16, 89: 58}
"""With no card to ask, those of a common one: a T4, an A100, an RTX 3090, an AGX Orin, an L4, or else an H100."""
_CARDS = {
    r"nvidia-v100": 70,
    r"nvidia-t4|quadro-rtx-[4568]000|nvidia-titan-rtx|geforce-rtx-20\d0(-ti)?": 75,
    r"nvidia-a(100|30)": 80,
    r"nvidia-a(2|10g?|16|40)|rtx-a\d000|geforce-rtx-30\d0(-ti)?": 86,
    r"jetson-(agx-orin-(32|64)gb|orin-nano)": 87,
    r"nvidia-l(4|40s?)|geforce-rtx-40\d0(-ti)?": 89,
    r"nvidia-h[12]00": 90,
    r"nvidia-b[12]00": 100,
    r"geforce-rtx-50\d0(-ti)?": 120,
}


@dataclass(frozen=True)
class Gpu(Target):
    """A GPU of compute capability `sm`. A block may use `shared_bytes` of shared memory.

    With `tf32`, the rules may round the factors of float32 products to 10 bits of fraction, for the tensor cores.
    """

    sm: int = 80
    shared_bytes: int = 1024 * _SHARED_KIB[80]
    processors: int = 108
    tf32: bool = False

    @property
    def products(self) -> int:
        """About how many float16 products a multiprocessor sums in a cycle by mma.sync. Only Hopper's is measured."""
        return 1050 if self.sm in (80, 90, 100, 103) else 450

    @property
    def arch(self) -> str:
        """NVRTC's name for the machine code."""
        return "sm_90a" if self.sm == 90 else f"sm_{self.sm}"


def gpu(sm: int) -> Gpu:
    """The target for a compute capability, such as 86 for 8.6."""
    if sm not in _SHARED_KIB:
        known = ", ".join(f"sm_{known}" for known in _SHARED_KIB)
        raise TargetError(f"sm_{sm} is not supported; the GPU architectures are {known}")
    features = {f"sm_{older}" for older in _SHARED_KIB if older <= sm} | ({"sm_90a"} if sm == 90 else set())
    return Gpu("cuda", frozenset(features), sm, 1024 * _SHARED_KIB[sm], _PROCESSORS.get(sm, 132))


def parse(spelling: str) -> Gpu | None:
    """The GPU that `spelling` names. A card that is present takes its place, since kernels must run there."""
    if (plain := re.sub(r"\s+--?tf32\b", "", spelling)) != spelling:
        return (card := parse(plain)) and replace(card, tf32=True)
    if (plain := re.sub(r"\s+--?no-wgmma\b", "", spelling)) != spelling:
        return (card := parse(plain)) and replace(card, features=card.features - {"sm_90a"})
    if found := re.fullmatch(r"cuda(?:\s+--?arch=sm_(\d{2,3})a?)?", spelling):
        named = int(found[1] or 0)
    elif not (named := next((sm for cards, sm in _CARDS.items() if re.fullmatch(f"nvidia/({cards})", spelling)), 0)):
        return None
    if why_absent():
        return gpu(named or 80)
    if named not in (0, sm := present()):
        warnings.warn(
            f"the target {spelling} is sm_{named}, but the GPU here is sm_{sm}; building for that", stacklevel=1
        )
    return replace(gpu(sm), processors=cupy().cuda.Device().attributes["MultiProcessorCount"])


@cache
def cupy() -> ModuleType:
    """The CuPy module, with a card to run on."""
    if reason := why_absent():
        raise TargetError(reason)
    import cupy  # optional

    return cupy


@cache
def driver() -> ctypes.CDLL:
    """The CUDA driver, for the calls that CuPy lacks."""
    return ctypes.CDLL("libcuda.so.1")


def call_driver(name: str, *arguments: object) -> None:
    """Call a function of the driver, and raise a TargetError if it fails."""
    if status := getattr(driver(), name)(*arguments):
        driver().cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
        raise TargetError(f"the GPU's driver failed in {name}, with error {status}: {(text.value or b'').decode()}")


def present() -> int:
    """The compute capability of the current card."""
    return int(cupy().cuda.Device().compute_capability)


def why_absent() -> str | None:
    """Why kernels cannot run here, or None if they can."""
    try:
        import cupy  # optional
    except ImportError:
        return lacking("running on a GPU", "cuda")
    try:
        sm = int(cupy.cuda.Device().compute_capability)
    except RuntimeError as error:
        return f"no usable GPU was found ({str(error).splitlines()[0]})"
    return None if sm in _SHARED_KIB else f"the GPU here is sm_{sm}, which is not supported"

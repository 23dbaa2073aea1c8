"""What the rules and the emitter know about a CPU, and how that is read from this machine."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from refcomp.spec.backend import ARENA_ALIGNMENT, Target
from refcomp.spec.dtypes import I32, I64, DType
from refcomp.support import libraries, pages
from refcomp.support.errors import TargetError
from refcomp.support.extras import lacking

CACHE_LINE = 64
X86_BASELINE = frozenset({"sse", "sse2", "cmov"})
_VECTOR_BYTES = {"avx512f": 64, "avx": 32, "sse2": 16, "neon": 16}
_ARM_FPUS = ("neon", "vfp4d16sp", "fp-armv8d16")
ALL_MEMORY = 1 << 30
"""The size of the caches of a core that has none: all its memory is equally near."""


class Isa(StrEnum):
    """An instruction set, as the start of a triple. It keys what is written out for each, such as a spin-wait hint."""

    X86 = "x86_64"
    AARCH64 = "aarch64"
    THUMB = "thumb"


@dataclass(frozen=True, repr=False)
class CpuTarget(Target):
    """A CPU. `features` has LLVM's names; the code uses those and no others, and is tuned for the model `cpu`.

    Calls run natively, or else in an emulator. Rules and passes ask for a property below, never for a model.
    """

    triple: str = ""
    cpu: str = "generic"
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    emulated: bool = False

    def __repr__(self) -> str:  # tuning records store a checksum of this text
        return f"CpuTarget({self.triple}, {self.cpu}, {sorted(self.features)}, {self.l1_bytes}, {self.l2_bytes})"

    @property
    def isa(self) -> Isa:
        return next(isa for isa in Isa if self.triple.replace("arm64", "aarch64").startswith(isa))

    @property
    def word(self) -> DType:
        """The integer type that is as wide as an address."""
        return I32 if self.triple.startswith(Isa.THUMB) else I64

    @property
    def bare_metal(self) -> bool:
        """Whether the code is firmware: it has one thread, a small stack, little flash, and C arrays as arguments."""
        return "-none-" in self.triple

    @property
    def has_caches(self) -> bool:
        """Whether an access costs more when it is far from the last, so that packing and prefetching can pay."""
        return self.l1_bytes < ALL_MEMORY

    @property
    def vector_bytes(self) -> int:
        """The size of the widest register, which is a general one if the core has no vectors."""
        return next((size for feature, size in _VECTOR_BYTES.items() if feature in self.features), self.word.bytes)

    @property
    def has_vectors(self) -> bool:
        return self.vector_bytes > self.word.bytes

    @property
    def has_masks(self) -> bool:
        """Whether a load or store under a mask costs what a plain one does, at every element size."""
        return "avx512bw" in self.features

    def masks_loads(self, dtype: DType) -> bool:
        """Whether one instruction loads a vector of this type under a mask."""
        return self.has_masks or ("avx" in self.features and dtype.bytes >= 4)

    @property
    def registers(self) -> int:
        """How many registers can hold data: vector ones, or else the general ones that addresses leave free."""
        return 32 if self.features & {"avx512f", "neon"} else 16 if self.has_vectors else 10

    @property
    def has_fma(self) -> bool:
        return bool(self.features & {"fma", *_ARM_FPUS})

    @property
    def has_float64(self) -> bool:
        return bool(self.features & {"sse2", "neon", "fp-armv8d16"})

    @property
    def converts_f16(self) -> bool:
        """Whether the CPU has instructions that convert between float16 and float32."""
        return bool(self.features & {"f16c", *_ARM_FPUS})

    @property
    def arena_alignment(self) -> int:
        return 8 if self.bare_metal else ARENA_ALIGNMENT

    def lanes(self, dtypes: Iterable[DType]) -> int:
        """How many iterations that use these types fit in a vector. Floats are computed in 32 bits at least."""
        widest = max((max(dtype.bytes, 4 * dtype.is_float) for dtype in dtypes), default=8)
        return self.vector_bytes // widest if self.has_vectors else 1


@cache
def host() -> CpuTarget:
    """The machine that this process runs on."""
    import llvmlite.binding as llvm  # slow to import

    triple = llvm.get_process_triple()
    if not triple.startswith(("x86_64", "aarch64", "arm64")) or "windows" in triple:
        raise TargetError(f"the cpu target needs x86-64 or AArch64 with POSIX threads, but this machine is {triple}")
    try:
        features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot read them on every system
        features = frozenset()
    features |= X86_BASELINE if triple.startswith("x86_64") else {"neon"}
    caches = _cache_bytes(1, CpuTarget.l1_bytes), _cache_bytes(2, CpuTarget.l2_bytes)
    found = CpuTarget("cpu", features, triple, llvm.get_host_cpu_name(), *caches)
    page_out_llvm()
    return found


def page_out_llvm() -> None:
    """Loading LLVM makes over 30 MB of it resident, and compiling 70 MB. None is needed while a model runs."""
    libraries.page_out("libllvmlite.so")
    pages.trim_heap()


def _cache_bytes(level: int, default: int) -> int:
    """The size of the first core's data cache at one level, if Linux tells it."""
    for entry in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError):
            facts = " ".join((entry / name).read_text().strip() for name in ("level", "type", "size"))
            if found := re.fullmatch(rf"{level} (?:Data|Unified) ([1-9]\d*)K", facts):
                return int(found[1]) << 10
    return default


def describe(target: CpuTarget, threads: int) -> str:
    """The processor's model, and what code for it may use. The number stands for the features and cache sizes."""
    code = f"{target.cpu} code {zlib.crc32(repr(target).encode()):08x}"
    if target.emulated:
        return f"an emulator, {code}"
    facts = Path("/proc/cpuinfo")
    model = re.search(r"^(?:model name|CPU part)\s*: (.*)", facts.read_text() if facts.exists() else "", re.M)
    return f"{model[1].strip() if model else host().cpu}, {code}, {threads} thread{'s' * (threads > 1)}"


def unavailable(target: CpuTarget) -> str | None:
    """Why this machine cannot run code for `target`, or None if it can."""
    if target.emulated:
        return None if find_spec("unicorn") and find_spec("elftools") else lacking("its emulator", "arm")
    if target.triple != host().triple:
        return f"this machine is {host().triple}, not {target.triple}"
    missing = sorted(target.features - host().features)
    return f"this CPU lacks {', '.join(missing)}, which code for {target.name!r} may use" if missing else None

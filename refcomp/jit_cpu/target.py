"""What the rules and the emitter know about a CPU, and the spellings that name one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from refcomp.spec.backend import Target
from refcomp.spec.dtypes import DType
from refcomp.spec.errors import TargetError

_V1 = frozenset({"sse", "sse2", "cmov"})
_V2 = _V1 | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"}
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_X86_MODELS = {
    name: features
    for names, features in (
        (("x86-64",), _V1),
        (("x86-64-v2", "nehalem", "westmere"), _V2),
        (("sandybridge", "ivybridge"), _V2 | {"avx"}),
        (("x86-64-v3", "core-avx2", "haswell", "broadwell", "skylake", "znver1", "znver2", "znver3"), _V3),
        (("alderlake", "raptorlake"), _V3 | {"avxvnni"}),
        (("x86-64-v4", "skylake-avx512"), _V4),
        (
            ("cascadelake", "icelake-client", "icelake-server", "sapphirerapids", "znver4", "znver5"),
            _V4 | {"avx512vnni"},
        ),
    )
    for name in names
}
_IGNORED_OPTIONS = ("keys", "num-cores", "link-params", "opt-level")


@dataclass(frozen=True, repr=False)
class CpuTarget(Target):
    """A CPU. `features` has LLVM's names; the code uses those and no others, and is tuned for the model `cpu`."""

    triple: str = ""
    cpu: str = "generic"
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10

    def __repr__(self) -> str:
        return f"CpuTarget({self.triple}, {self.cpu}, {sorted(self.features)}, {self.l1_bytes}, {self.l2_bytes})"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 16 if self.is_x86 and "avx512f" not in self.features else 32

    def lanes(self, dtypes: Iterable[DType]) -> int:
        """How many iterations that use these types fit in a vector. Floats are computed in 32 bits at least."""
        return self.vector_bytes // max((max(dtype.bytes, 4 * dtype.is_float) for dtype in dtypes), default=8)

    @property
    def has_fma(self) -> bool:
        return not self.is_x86 or "fma" in self.features

    @property
    def converts_f16(self) -> bool:
        """Whether the CPU has instructions that convert between float16 and float32."""
        return not self.is_x86 or "f16c" in self.features


@cache
def host() -> CpuTarget:
    """The machine that this process runs on."""
    import llvmlite.binding as llvm

    triple = llvm.get_process_triple()
    if not triple.startswith(("x86_64", "aarch64", "arm64")) or "windows" in triple:
        raise TargetError(f"the cpu target needs x86-64 or AArch64 with POSIX threads, but this machine is {triple}")
    try:
        features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot read them on every system
        features = frozenset()
    features |= _V1 if triple.startswith("x86_64") else {"neon"}
    return CpuTarget("cpu", features, triple, llvm.get_host_cpu_name(), **_cache_sizes())


def _cache_sizes() -> dict[str, int]:
    sizes = {}
    for entry in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((entry / name).read_text().strip() for name in ("level", "type", "size"))
        except OSError:
            continue
        if level in ("1", "2") and kind != "Instruction" and size.endswith("K") and int(size[:-1]):
            sizes[f"l{level}_bytes"] = int(size[:-1]) << 10
    return sizes


def parse_target(spelling: str) -> CpuTarget | None:
    """The target for `cpu`, or for `llvm` with TVM's options. None if `spelling` is neither."""
    kind, *options = spelling.split() or [""]
    if kind not in ("cpu", "llvm"):
        return None
    target = host()
    settings = {key: value for key, _, value in (option.lstrip("-").partition("=") for option in options)}
    for key in settings:
        if key not in ("mcpu", "mattr", "mtriple", *_IGNORED_OPTIONS):
            raise TargetError(f"unknown option -{key} in the target {spelling!r}; use -mcpu, -mattr or -mtriple")
    if settings.get("mtriple", target.triple).split("-")[0] != target.triple.split("-")[0]:
        raise TargetError(f"cannot compile for {settings['mtriple']!r} on this machine, which is {target.triple}")
    models = _X86_MODELS if target.is_x86 else {"generic": frozenset({"neon"})}
    cpu = settings.get("mcpu", "native")
    cpu = "x86-64" if cpu == "generic" and target.is_x86 else cpu
    if cpu in models:
        target = replace(target, cpu=cpu, features=models[cpu])
    elif cpu not in ("native", target.cpu):
        raise TargetError(f"unknown CPU {cpu!r}; the names are native, {', '.join(models)}")
    for attribute in filter(None, settings.get("mattr", "").split(",")):
        having = [features for features in (*models.values(), host().features) if attribute[1:] in features]
        if not attribute.startswith("+") or not having:
            raise TargetError(f"cannot use -mattr={attribute}: give +FEATURE, or pick a lesser CPU with -mcpu")
        target = replace(target, features=target.features | min(having, key=len))
    return replace(target, name=" ".join([kind, *options]))


def unavailable(target: CpuTarget) -> str | None:
    """Why this machine cannot run code for `target`, or None if it can."""
    if target.triple != host().triple:
        return f"this machine is {host().triple}, not {target.triple}"
    missing = sorted(target.features - host().features)
    return f"this CPU lacks {', '.join(missing)}, which code for {target.name!r} may use" if missing else None

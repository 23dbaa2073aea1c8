"""What the rules and the emitter know about a CPU, and the spellings that name one."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from refcomp.spec.backend import ARENA_ALIGNMENT, Target
from refcomp.spec.dtypes import I32, I64, DType
from refcomp.support.errors import TargetError
from refcomp.support.extras import lacking

CACHE_LINE = 64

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
_ARM_MODELS = {
    name: frozenset(features.split())
    for names, features in (
        ("generic cortex-a53 cortex-a57 cortex-a72 cortex-a73", "neon"),
        ("cortex-a55 cortex-a76 cortex-a78 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2", "neon dotprod"),
    )
    for name in names.split()
}
_CORTEX_M = {  # the version of the architecture, and the features
    "cortex-m4": ("v7em", frozenset({"dsp", "vfp4d16sp"})),
    "cortex-m7": ("v7em", frozenset({"dsp", "fp-armv8d16"})),
}
_VECTOR_BYTES = {"avx512f": 64, "avx": 32, "sse2": 16, "neon": 16}
_ARM_FPUS = ("neon", "vfp4d16sp", "fp-armv8d16")
_ALL_MEMORY = 1 << 30
"""The size of the caches of a core that has none: all its memory is equally near."""
_SHORTHANDS = {"aarch64": "llvm -mtriple=aarch64 -mcpu=cortex-a76"} | {m: f"llvm -mcpu={m}" for m in _CORTEX_M}
_OPTIONS = ("mcpu", "mattr", "mtriple", "march", "mfloat-abi")
_IGNORED_OPTIONS = (
    "keys num-cores link-params opt-level device model runtime system-lib executor unpacked-api interface-api"
)
_UNUSED_ARM_FEATURES = r"\+(v[89](\.\d)?a|fp-armv8|fullfp16|fp16|fp16fml|bf16|i8mm|sve2?|sme2?|crc|crypto|simd)"
_PLAIN_WORDS = ("", "unknown", "none", "pc", "conda", "redhat", "suse", "alpine", "poky", "elf", "gnu", "musl")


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
        return I32 if self.isa is Isa.THUMB else I64

    @property
    def bare_metal(self) -> bool:
        """Whether the code is firmware: it has one thread, a small stack, little flash, and C arrays as arguments."""
        return "-none-" in self.triple

    @property
    def has_caches(self) -> bool:
        """Whether an access costs more when it is far from the last, so that packing and prefetching can pay."""
        return self.l1_bytes < _ALL_MEMORY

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


def _cache_sizes() -> dict[str, Any]:
    sizes = {}
    for entry in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((entry / name).read_text().strip() for name in ("level", "type", "size"))
        except OSError:
            continue
        if level in ("1", "2") and kind != "Instruction" and size.endswith("K") and int(size[:-1]):
            sizes[f"l{level}_bytes"] = int(size[:-1]) << 10
    return sizes


def _settings(options: Iterable[str]) -> dict[str, str]:
    """The last value of each option, but every -mattr. Any -march is an Arm architecture, with no extensions."""
    settings, attributes = dict[str, str](), list[str]()
    for key, _, value in (option.lstrip("-").partition("=") for option in options):
        if key not in (*_OPTIONS, *_IGNORED_OPTIONS.split()):
            raise TargetError(f"unknown option -{key} in the target; use -mcpu, -mattr or -mtriple")
        if key == "march":
            value, *extensions = value.split("+")
            attributes += [f"+{extension}" for extension in extensions]
        attributes += value.split(",") * (key == "mattr")
        settings[key] = value
    march = settings.get("march", "")
    if march in ("x86-64", "x86_64") and "mcpu" in settings:  # for llc it names the architecture
        settings["march"] = "x86_64"
    elif march and not march.startswith(("arm", "thumb", "aarch64")):  # for a C compiler on x86, the model
        del settings["march"]
        if settings.setdefault("mcpu", march) != march:
            raise TargetError(f"-march={march} and -mcpu={settings['mcpu']} disagree; give one of them")
    return settings | {"mattr": ",".join(filter(None, attributes))}


def _system(triple: str) -> list[str]:
    """A triple's operating system and ABI, without versions and without the words that leave the code as it is."""
    return [re.sub(r"(?<=darwin)[\d.]+$", "", word) for word in triple.split("-")[1:] if word not in _PLAIN_WORDS]


def _family(settings: Mapping[str, str]) -> tuple[CpuTarget, Mapping[str, frozenset[str]]]:
    """The plainest target of the kind that -mtriple, -march and -mcpu all ask for, and that kind's models."""
    cpu, triple = settings.get("mcpu", ""), re.sub(r"^(armv[\d.]+e?)-([am])\b", r"\1\2", settings.get("mtriple", ""))
    architectures = [word for word in (triple.split("-")[0], settings.get("march", "").replace("-", "")) if word]
    system, abi = _system(triple), settings.get("mfloat-abi")

    def all_are(pattern: str) -> bool:
        return all(re.fullmatch(pattern, word) for word in architectures)

    cores = {name: features for name, (version, features) in _CORTEX_M.items() if all_are(f"(arm|thumb)({version})?")}
    thumb = cores and (cpu.startswith("cortex-m") or set(architectures) - {"arm", "thumb"})
    if abi not in (None, "hard") or (thumb and "eabi" in system and not abi):
        raise TargetError("the code passes floats in the FPU's registers, so it needs -mfloat-abi=hard")
    if thumb and system in ([], ["eabi"], ["eabihf"]):
        version, _ = _CORTEX_M[cpu if cpu in cores else next(iter(cores))]
        triple = f"thumb{version}-unknown-none-eabihf"
        return CpuTarget("", frozenset(), triple, "", _ALL_MEMORY, _ALL_MEMORY, emulated=True), cores
    named = architectures or (cpu.startswith(("cortex-a", "neoverse")) and host().isa is not Isa.AARCH64)
    if named and all_are(r"aarch64|arm64|armv[89](\.\d)?a") and system in ([], ["linux"]):
        return CpuTarget("", _ARM_MODELS["generic"], "aarch64-unknown-linux-gnu", emulated=True), _ARM_MODELS
    if all_are(host().triple.split("-")[0]) and system in ([], _system(host().triple)):
        return host(), _X86_MODELS if host().isa is Isa.X86 else _ARM_MODELS
    asked = " ".join(f"-{key}={settings[key]}" for key in ("mtriple", "march", "mcpu") if key in settings)
    known = f"this machine ({host().triple}), aarch64-linux-gnu and thumbv7em-none-eabihf"
    raise TargetError(f"cannot compile for {asked}, only for {known}")


def parse_target(spelling: str) -> CpuTarget | None:
    """The target for one of our names, or for `llvm` or `c` with TVM's options. None if `spelling` is neither."""
    words = spelling.split() or [""]
    kind, *options = *_SHORTHANDS.get(words[0], words[0] or "?").split(), *words[1:]
    if kind not in ("cpu", "llvm", "c"):
        return None
    target, models = _family(settings := _settings(options))
    cpu = settings.get("mcpu", next(iter(models)) if target.emulated else "native")
    cpu = "x86-64" if cpu == "generic" and models is _X86_MODELS else cpu
    if cpu in models:
        target = replace(target, cpu=cpu, features=models[cpu])
    elif target.emulated or cpu not in ("native", target.cpu):
        known = [*["native"] * (not target.emulated), *(_CORTEX_M | dict(models))]
        raise TargetError(f"unknown CPU {cpu!r}; the names are {', '.join(known)}")
    for attribute in filter(None, settings["mattr"].split(",")):
        if models is _ARM_MODELS and re.fullmatch(_UNUSED_ARM_FEATURES, attribute):
            continue
        having = [features for features in models.values() if attribute[1:] in features]
        having += [frozenset({attribute[1:]}) & host().features] * (not having and not target.emulated)
        if not attribute.startswith("+") or not any(having):
            raise TargetError(f"cannot use -mattr={attribute}: give +FEATURE, or pick a lesser CPU with -mcpu")
        target = replace(target, features=target.features | min(having, key=len))
    return replace(target, name=" ".join(words))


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

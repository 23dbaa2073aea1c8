"""The CPU models that have a name, and the spellings of a target: ours, and TVM's `llvm -mcpu=... -mattr=...`.

A new core is a row of a table here. Everything else follows from its triple and its features.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from refcomp.jit_cpu.target import ALL_MEMORY, X86_BASELINE, CpuTarget, Isa, host
from refcomp.support.errors import TargetError

Models = Mapping[str, frozenset[str]]
"""The features of each model, by its name. The plainest comes first."""


def _models(*rows: tuple[str, Iterable[str]]) -> Models:
    return {name: frozenset(features) for names, features in rows for name in names.split()}


_V2 = X86_BASELINE | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"}
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_X86_MODELS = _models(
    ("x86-64", X86_BASELINE),
    ("x86-64-v2 nehalem westmere", _V2),
    ("sandybridge ivybridge", _V2 | {"avx"}),
    ("x86-64-v3 core-avx2 haswell broadwell skylake znver1 znver2 znver3", _V3),
    ("alderlake raptorlake", _V3 | {"avxvnni"}),
    ("x86-64-v4 skylake-avx512", _V4),
    ("cascadelake icelake-client icelake-server sapphirerapids znver4 znver5", _V4 | {"avx512vnni"}),
)
_ARM_MODELS = _models(
    ("generic cortex-a53 cortex-a57 cortex-a72 cortex-a73", {"neon"}),
    ("cortex-a55 cortex-a76 cortex-a78 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2", {"neon", "dotprod"}),
)
_CORTEX_M = {  # the version of the architecture, and the features
    "cortex-m4": ("v7em", frozenset({"dsp", "vfp4d16sp"})),
    "cortex-m7": ("v7em", frozenset({"dsp", "fp-armv8d16"})),
}
SHORTHANDS = {"aarch64": "llvm -mtriple=aarch64 -mcpu=cortex-a76"} | {m: f"llvm -mcpu={m}" for m in _CORTEX_M}
_OPTIONS = ("mcpu", "mattr", "mtriple", "march", "mfloat-abi")
_IGNORED_OPTIONS = (
    "keys num-cores link-params opt-level device model runtime system-lib executor unpacked-api interface-api"
)
_UNUSED_ARM_FEATURES = r"\+(v[89](\.\d)?a|fp-armv8|fullfp16|fp16|fp16fml|bf16|i8mm|sve2?|sme2?|crc|crypto|simd)"
_PLAIN_WORDS = ("", "unknown", "none", "pc", "conda", "redhat", "suse", "alpine", "poky", "elf", "gnu", "musl")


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


def _family(settings: Mapping[str, str]) -> tuple[CpuTarget, Models]:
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
        return CpuTarget("", frozenset(), triple, "", ALL_MEMORY, ALL_MEMORY, emulated=True), cores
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
    kind, *options = *SHORTHANDS.get(words[0], words[0] or "?").split(), *words[1:]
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
        # An attribute brings in the features of the least model that has it: +avx2 implies +avx.
        having = [features for features in models.values() if attribute[1:] in features]
        having += [frozenset({attribute[1:]}) & host().features] * (not having and not target.emulated)
        if not attribute.startswith("+") or not any(having):
            raise TargetError(f"cannot use -mattr={attribute}: give +FEATURE, or pick a lesser CPU with -mcpu")
        target = replace(target, features=target.features | min(having, key=len))
    return replace(target, name=" ".join(words))

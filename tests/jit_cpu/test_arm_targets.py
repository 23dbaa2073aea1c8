"""The Arm targets: their spellings, the emulator and its count, and the routines that their object files carry."""

import numpy as np
import pytest
import unicorn

import refcomp
from conformance.shapes import judge
from refcomp import te
from refcomp.jit_cpu.backend import BACKEND
from refcomp.jit_cpu.runtime import emulator
from refcomp.spec import arithmetic
from refcomp.spec.dtypes import F32, I32, I64, U32, U64
from tests.jit_cpu.test_cpu_emitter import edge_values, same_bits

TARGETS = ["cortex-m4", "cortex-m7", "aarch64"]


def mapping(function, count, *dtypes):
    inputs = [te.placeholder((count,), dtype, f"x{at}") for at, dtype in enumerate(dtypes)]
    return te.create_prim_func([*inputs, te.compute((count,), lambda i: function(*(x[i] for x in inputs)), "y")])


@pytest.mark.parametrize(
    ("spelling", "cpu", "features"),
    [
        ("c -keys=arm_cpu,cpu -link-params=0 -mcpu=cortex-m7", "cortex-m7", {"dsp", "fp-armv8d16"}),
        ("llvm -mtriple=thumbv7em-none-eabihf -mfloat-abi=hard", "cortex-m4", {"dsp", "vfp4d16sp"}),
        ("c -mtriple=arm-none-eabi -mcpu=cortex-m4 -mfloat-abi=hard", "cortex-m4", {"dsp", "vfp4d16sp"}),
        ("c -march=armv8.2-a+fp16+dotprod", "generic", {"neon", "dotprod"}),
        ("llvm -mtriple=aarch64-none-elf -mattr=+dotprod -mattr=+neon", "generic", {"neon", "dotprod"}),
        ("aarch64", "cortex-a76", {"neon", "dotprod"}),
        ("llvm -device=arm_cpu -mtriple=aarch64-linux-gnu -mattr=+v8.2a,+dotprod", "generic", {"neon", "dotprod"}),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72 -mattr=+neon", "cortex-a72", {"neon"}),
        ("aarch64 -mcpu=cortex-a72", "cortex-a72", {"neon"}),
        ("c -march=armv7e-m -runtime=c -system-lib=1 -executor=aot", "cortex-m4", {"dsp", "vfp4d16sp"}),
        ("c -march=armv8.2-a -mattr=+fullfp16,+dotprod,+i8mm", "generic", {"neon", "dotprod"}),
    ],
)
def test_a_spelling(spelling, cpu, features):
    target = BACKEND.target(spelling)
    assert (target.cpu, target.features, target.emulated) == (cpu, features, True)


@pytest.mark.parametrize(
    "spelling",
    [
        "c -mcpu=cortex-m0",
        "cortex-m7 -mattr=+avx2",
        "cortex-m4 -mfloat-abi=soft",
        "llvm -mtriple=riscv64",
        "llvm -mtriple=thumbv6m-none-eabi",
        "llvm -mtriple=thumbv7m-none-eabi",
        "c -march=armv8-m.main",
        "llvm -mtriple=aarch64_be-linux-gnu",
        "llvm -mtriple=aarch64-linux-android",
        "llvm -mtriple=aarch64-pc-windows-msvc",
        "llvm -mtriple=aarch64-linux-gnu_ilp32",
        "llvm -mtriple=arm64-apple-ios",
        "llvm -mtriple=thumbv7em-none-eabi",
        "llvm -mtriple=thumbv6m-none-eabihf -mcpu=cortex-m4",
        "llvm -mtriple=armv7l-linux-gnueabihf -mcpu=cortex-m4",
        "aarch64 -mcpu=cortex-m4",
        "aarch64 -mfloat-abi=soft",
        "aarch64 -march=armv7-a",
        "cortex-m4 -march=armv6-m",
        "cortex-m4 -mattr=+fp-armv8",
        "c -march=armv7e-m+nofp",
    ],
)
def test_a_core_that_is_not_supported(spelling):
    with pytest.raises(refcomp.TargetError):
        BACKEND.target(spelling)


@pytest.mark.parametrize("target", ["cortex-m7", "aarch64"])
def test_the_count_is_that_of_a_hook_on_each_instruction(target, monkeypatch):
    """The kernel has no condition, so no IT block, whose skipped instructions that hook would miss."""
    stepped, start = [], unicorn.Uc.emu_start

    def traced(machine, *args):
        machine.hook_add(unicorn.UC_HOOK_CODE, lambda *step: stepped.append(step[1]))
        start(machine, *args)

    kernel, x = refcomp.build(mapping(lambda x: x * x + 3, 1000, "int32"), target), np.arange(1000, dtype=np.int32)
    assert (kernel(x) == x * x + 3).all()
    counted = kernel.instructions
    monkeypatch.setattr(unicorn.Uc, "emu_start", traced)
    kernel(x)
    assert counted == len(stepped) > 750


@pytest.mark.parametrize("name", ["floor", "ceil", "trunc", "round", "mod", "cast"])
def test_a_core_without_float64_still_rounds_and_converts_float32(name):
    pairs = [(F32, I64), (F32, U64), (I64, F32), (U64, F32)] if name == "cast" else [(F32, F32)]
    for source, to in pairs:
        values = edge_values(source)
        values = np.append(values, np.float32([2**23 - 0.5, -(2**23) + 0.5, -0.75])) if source is F32 else values
        arrays = [grid.ravel() for grid in np.meshgrid(*[values] * (1 + (name == "mod")))]
        function = (lambda x, to=to: x.astype(to)) if name == "cast" else getattr(te, name.replace("mod", "fmod"))
        kernel = refcomp.build(mapping(function, arrays[0].size, *[source] * len(arrays)), "cortex-m4")
        assert same_bits(kernel(*arrays), arithmetic.apply(name, arrays, to)).all()


@pytest.mark.parametrize("name", ["fma", "sqrt", "floor", "ceil", "trunc", "round", "fmod", "min", "max", "exp"])
def test_a_core_without_float64_refuses_each_operation_on_it(name):
    arity = {"fma": 3, "fmod": 2, "min": 2, "max": 2}.get(name, 1)
    with pytest.raises(refcomp.TargetError, match="computes in float64"):
        refcomp.build(mapping(getattr(te, name), 3, *["float64"] * arity), "cortex-m4")


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_a_core_without_float64_still_reduces_any_angle(name):
    """The first three are float32s that come very near to a multiple of pi/2."""
    x = np.float32(
        [16367173 * 2.0**72, 10741887 * 2.0**11, 252.89820861816406, 0.75, -3.4e38, *1.7 ** np.arange(-9, 167)]
    )
    got, want = (
        refcomp.build(mapping(getattr(te, name), x.size, F32), "cortex-m4")(x),
        getattr(np, name)(x.astype(float)),
    )
    assert (abs(got - want) <= 4 * np.spacing(abs(want).astype(np.float32))).all()
    assert same_bits(got, arithmetic.apply(name, [x], F32)).all()


@pytest.mark.parametrize("source", [I32, U32, I64, U64], ids=str)
def test_a_core_without_float64_still_rounds_a_wide_integer_once(source):
    """bfloat16 has 8 bits, so 257 is halfway. Through the nearest float32, one more or less would be lost."""
    unit = 2 ** (source.bits - 10)
    cases = {257 * unit + 1: 258 * unit, 257 * unit: 256 * unit, 259 * unit - 1: 258 * unit}
    cases |= {-x: -y for x, y in cases.items() if source.is_signed}
    cases |= {source.highest: source.highest + 1, source.lowest + source.is_signed: source.lowest}
    kernel = refcomp.build(mapping(lambda x: x.astype("bfloat16"), len(cases), source), "cortex-m4")
    assert kernel(np.array(list(cases), source.numpy)).astype(float).tolist() == list(cases.values())


@pytest.mark.parametrize("target", TARGETS)
def test_an_index_past_32_bits_is_not_cut_short(target):
    table, places = te.placeholder((4,), "int32", "table"), te.placeholder((2,), "int64", "places")
    picked = te.compute((2,), lambda i: table[places[i]] + ((i + 1) * 2**31 // 3 % 7).astype("int32"), "picked")
    kernel = refcomp.build(te.create_prim_func([table, places, picked]), target)
    assert list(kernel(np.int32([5, 6, 7, 8]), np.array([3, 1]))) == [8 + 2**31 // 3 % 7, 6 + 2**32 // 3 % 7]
    with pytest.raises(refcomp.Trap, match="table"):
        kernel(np.int32([5, 6, 7, 8]), np.array([0, 2**32 + 1]))


@pytest.mark.parametrize("target", ["cortex-m7", "aarch64"])
@pytest.mark.parametrize("seed", range(8))
def test_a_generated_model(seed, target):
    assert judge(seed, target)[0] == "passed"


def test_a_call_keeps_a_counter_that_the_cache_dropped_for_another_threads(monkeypatch):
    monkeypatch.setattr(emulator, "_counter", emulator._counter.__wrapped__)
    kernel = refcomp.build(mapping(lambda x: x + x, 3, "int32"), "cortex-m7")
    assert list(kernel(np.int32([1, 2, 3]))) == [2, 4, 6] and kernel.instructions > 3

"""`build`, and the arguments that a kernel takes."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import refcomp
from refcomp import CompilerBug, Error, TargetError, te
from refcomp.driver import compile_func
from refcomp.driver.backends import load_backend
from refcomp.driver.compiler import Compiler
from refcomp.spec.backend import Pass
from refcomp.spec.expr import Op
from refcomp.spec.node import rewrite
from tests import support

REVERSE = """
@T.prim_func
def reverse(A: T.Buffer(("n",), "float32"), scale: T.float32, B: T.Buffer(("n",), "float32")):
    n = T.int64(bound=100)
    for i in range(n):
        B[i] = A[n - 1 - i] * scale
"""
TWO = """
@T.prim_func
def two(Low: T.Buffer((2,), "int32"), A: T.Buffer((2,), "int32"), High: T.Buffer((2,), "int32")):
    for i in range(2):
        Low[i] = A[i] - 1
        High[i] = High[i] + A[i] + 1
"""


@pytest.fixture(scope="module", params=["interp", "cpu", "cuda"])
def target(request):
    backend = load_backend(request.param)
    if reason := backend.unavailable(backend.target(request.param)):
        pytest.skip(reason)
    return request.param


@pytest.fixture(scope="module")
def reverse(target):
    return refcomp.build(refcomp.parse(REVERSE), target, check=True)


@pytest.fixture(scope="module")
def two(target):
    return refcomp.build(refcomp.parse(TWO), target)


def count(n, dtype=np.float32):
    return np.arange(n, dtype=dtype)


def test_outputs_are_given_or_allocated(reverse):
    out = np.empty(3, np.float32)
    assert reverse(count(3), 2, out) is out
    assert out.tolist() == [4, 2, 0]
    assert reverse(count(3), np.float32(-1)).tolist() == [-2, -1, 0]
    assert reverse(scale=0.5, A=count(2)).tolist() == [0.5, 0]
    assert reverse(count(0), 1).shape == (0,)


def test_outputs_may_be_left_out_wherever_they_stand(two):
    a, low, high = np.array([[5, 7], [0, 0], [100, 100]], np.int32)
    assert [result.tolist() for result in two(a)] == [[4, 6], [6, 8]]
    assert two(low, a)[0] is low
    assert two(a, High=high)[1].tolist() == [106, 108]


@pytest.mark.parametrize("body", ["if i > 0: B[i] = 1", "B[i] = B[i] + T.min(i, 1)", "B[i] = T.min(i, 1)"])
def test_a_large_output_starts_as_zeros(body, monkeypatch):
    text = f'@T.prim_func\ndef f(B: T.Buffer((99999,), "int32")):\n    for i in range(99999):\n        {body}'
    kernel = refcomp.build(refcomp.parse(text), "cpu")
    monkeypatch.setattr(load_backend("cpu"), "empty", lambda shape, dtype: np.full(shape, 7, dtype))
    assert kernel().tolist() == [0] + [1] * 99998


@pytest.mark.parametrize("target", ["interp", "cpu"])
def test_an_output_that_is_never_reached_is_still_an_output(target):
    never = support.func("A: f32[4]; B: f32[4]", "for i in range(0): B[i] = A[i]")
    assert refcomp.build(never, target)(np.ones(4, np.float32)).tolist() == [0] * 4


def test_any_layout_works(reverse):
    wide = count(8)
    reverse(count(8)[::-2], 1, wide[::2])
    assert wide.tolist() == [1, 1, 3, 3, 5, 5, 7, 7]
    source, result = (np.zeros(161, np.uint8)[1:].view(np.float32) for _ in range(2))
    source[:] = count(40)
    assert reverse(source, 1, result).tolist() == list(range(39, -1, -1))
    assert reverse(np.broadcast_to(np.float32(3), (2,)), 2).tolist() == [6, 6]


def test_inputs_are_read_before_an_overlapping_output_is_written(reverse):
    same, shifted = count(4), count(5)
    assert reverse(same, 1, same).tolist() == [3, 2, 1, 0]
    reverse(shifted[:4], shifted[1, ...], shifted[1:])
    assert shifted.tolist() == [0, 3, 2, 1, 0]


def test_outputs_may_interleave_but_not_overlap(two):
    both = np.zeros(4, np.int32)
    two(both[::2], count(2, np.int32), both[1::2])
    assert both.tolist() == [-1, 1, 0, 2]
    with pytest.raises(Error, match="the outputs Low and High share memory"):
        two(both[:2], count(2, np.int32), both[1:3])


class Foreign:
    """An array from some other library, which offers only DLPack."""

    def __init__(self, array, device=1):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: (device, 0)


def test_dlpack_shares_memory(reverse):
    out = np.zeros(3, np.float32)
    reverse(Foreign(count(3)), 1, Foreign(out))
    assert out.tolist() == [2, 1, 0]
    with pytest.raises(Error, match="argument A: it is on a GPU"):
        refcomp.build(refcomp.parse(REVERSE), "cpu")(Foreign(out, device=2), 1)


@pytest.mark.parametrize(
    ("args", "named", "message"),
    [
        ((count(3),), {}, r"reverse takes \(A, scale, B\), of which B may be left out, but got 1 argument$"),
        ((count(3),) * 4, {}, "but got 4 arguments"),
        ((count(3), 1), {"C": 1}, "reverse has no parameter C"),
        ((count(3), 1), {"A": count(3)}, "reverse got A twice"),
        ((count(3, np.float64), 1), {}, "A must be float32, but it is float64"),
        ((count(3, ">f4"), 1), {}, "A must be float32, but it is >f4"),
        ((count(4).reshape(2, 2), 1), {}, r"A must have shape \(n,\), but it has \(2, 2\)"),
        ((count(3), 1, count(4)), {}, r"B must have shape \(n,\) with n = 3, but it has \(4,\)"),
        ((count(3), 1), {"n": 4}, "with n = 4"),
        ((count(3), 1), {"n": [3]}, "the size n must be an integer"),
        ((count(101), 1), {}, "the size n is 101, outside its range of 0 to 100"),
        (([1.0, 2.0], 1), {}, "argument A: expected a NumPy array or one with DLPack, got list"),
        ((count(3), None), {}, "argument scale: .* got NoneType"),
        ((count(1), 1, np.frombuffer(bytes(4), np.float32)), {}, "B is an output, but its array is read-only"),
        ((count(2), 1, np.lib.stride_tricks.as_strided(count(1), (2,), (0,))), {}, "B is an output, but .* broadcast"),
    ],
)
def test_bad_arguments(reverse, args, named, message):
    with pytest.raises(Error, match=message):
        reverse(*args, **named)


def test_a_scalar_must_fit_and_a_size_must_be_known():
    text = '@T.prim_func\ndef f(x: T.int8, B: T.Buffer(("n",), "int8")):\n    n = T.int64(bound=2**60)\n    B[0] = x'
    kernel = refcomp.build(refcomp.parse(text), "cpu")
    for x, named, message in [
        (300, {"n": 1}, "300 does not fit int8"),
        (1.5, {"n": 1}, "1.5 does not fit int8"),
        (1, {}, r"do not decide the size n; pass n="),
        (1, {"n": 2**59}, "does not fit in memory"),
    ]:
        with pytest.raises(Error, match=message):
            kernel(x, **named)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (("tpu",), TargetError, "unknown target 'tpu'; the targets are interp, cpu, cuda"),
        ((None,), Error, "target must be a string"),
        (("cpu", 0), Error, "threads must be a whole number"),
        (("cpu", 1.5), Error, "threads must be a whole number"),
    ],
)
def test_bad_options(args, error, message):
    with pytest.raises(error, match=message):
        refcomp.build(refcomp.parse(TWO), *args)


def test_the_thread_setting(monkeypatch):
    monkeypatch.setenv("REFCOMP_NUM_THREADS", " 3 ")
    assert (Compiler.create("cpu").threads, Compiler.create("cpu", 2).threads) == (3, 2)
    monkeypatch.setenv("REFCOMP_NUM_THREADS", "many")
    with pytest.raises(Error, match="REFCOMP_NUM_THREADS must be a whole number"):
        Compiler.create("cpu")


def test_what_is_not_one_program():
    with pytest.raises(Error, match=r"got str; refcomp\.parse reads text"):
        refcomp.build(TWO)
    with pytest.raises(Error, match="pick one of reverse, two"):
        refcomp.build(refcomp.parse(REVERSE + TWO))


def test_a_missing_gpu_stops_the_call_and_not_the_build(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    kernel = refcomp.build(refcomp.parse(TWO), "cuda")
    assert "__global__" in kernel.source
    with pytest.raises(TargetError, match=r"cannot run on cuda: .*cuda extra"):
        kernel(count(2, np.int32))


def matmul():
    a, b, k = te.placeholder((9, 20), name="A"), te.placeholder((20, 17), name="B"), te.reduce_axis((0, 20), "k")
    return te.create_prim_func([a, b, te.compute((9, 17), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="C")])


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_strict_lowered_program_keeps_the_bits_and_builds_again(name):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(9, 20)).astype(np.float32), random.normal(size=(20, 17)).astype(np.float32)
    lowered = refcomp.lower(matmul(), name, strict=True)
    assert lowered.lowered
    np.testing.assert_array_equal(refcomp.build(lowered, "interp")(a, b), sum(a[:, k, None] * b[k] for k in range(20)))
    assert refcomp.build(lowered, name).program == lowered


def test_strict_refuses_a_schedule_that_rounds():
    schedule = refcomp.Schedule(matmul())
    schedule.contract(schedule.get_block("C"))
    assert "as it stands" in refcomp.build(schedule).report
    with pytest.raises(refcomp.ScheduleError, match="only exact steps"):
        refcomp.build(schedule, strict=True)


def subtract_instead(func):
    return rewrite(func, lambda node: node.but(name="sub") if isinstance(node, Op) and node.name == "add" else None)


def test_check_catches_a_wrong_pass(monkeypatch):
    backend = load_backend("cpu")
    passes = backend.passes(backend.target("cpu"))
    monkeypatch.setattr(backend, "passes", lambda target: [Pass("sabotage", subtract_instead), *passes])
    with pytest.raises(CompilerBug, match="sabotage"):
        refcomp.build(refcomp.parse(TWO), check=True)


def test_check_catches_wrong_code():
    compiler = Compiler.create("cpu", check=True)
    lowered = compiler.lower(refcomp.parse(TWO))
    kernel = compile_func(compiler, replace(lowered, func=subtract_instead(lowered.func)))
    kernel.variant.program = lowered.func
    with pytest.raises(CompilerBug, match=r"(?s)differs from the interpreter.*High"):
        kernel(count(2, np.int32))


def test_calls_from_several_threads():
    kernel = refcomp.build(matmul())
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: kernel(np.full((9, 20), n, "f"), np.ones((20, 17), "f")), range(200)))
    assert [np.unique(result).tolist() for result in results] == [[20 * n] for n in range(200)]


def test_another_package_adds_a_back_end(tmp_path):
    (tmp_path / "toy-1.dist-info").mkdir()
    (tmp_path / "toy-1.dist-info/METADATA").write_text("Name: toy\nVersion: 1\n")
    (tmp_path / "toy-1.dist-info/entry_points.txt").write_text("[refcomp.backends]\nbad = gone:X\ntoy = toy:BACKEND\n")
    (tmp_path / "toy.py").write_text(
        "from refcomp.interp.backend import BACKEND as base\n"
        "from refcomp.spec.backend import Target\n"
        "BACKEND = type('Toy', (type(base),), {'target': lambda _, name: Target(name) if name == 'toy' else None})()\n"
    )
    script = f"import sys; sys.path.append({str(tmp_path)!r}); import refcomp, numpy\n"
    script += f"print(refcomp.build(refcomp.parse({REVERSE!r}), 'toy', check=True)(numpy.float32([1, 2]), 3))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[6. 3.]\n"

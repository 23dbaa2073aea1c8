"""Regions, aliases and sizes from the data: generated programs against NumPy, and what must happen in place."""

import os
import random
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import refcomp
from refcomp import Error, Graph, InvalidProgram, Trap, ops, te
from refcomp.spec.backend import Loop, flattened

SCALE = int(os.environ.get("REFCOMP_TEST_SCALE", "1"))


class Eager:
    """The operators that the generator uses, on NumPy arrays."""

    reshape, arange, gather, constant = np.reshape, np.arange, np.take, np.asarray
    reduce_sum = np.sum

    def scatter_elements(x, at, values):
        (y := x.copy())[at] = values
        return y

    def cond(condition, then, otherwise):
        return then() if condition else otherwise()

    def while_loop(condition, body, states):
        while condition(*states):
            states = body(*states)
        return states

    def data_size(count, bound, name):
        return int(count)


def generated(seed, library, values, count, depth=0):
    """`count` vectors of four integers. Values are passed on, swapped and updated far more often than computed."""
    rng, values = random.Random(seed), list(values)
    for _ in range(rng.randrange(1, 5)):
        a, b, (left, right) = rng.choice(values), rng.choice(values), (rng.random(), rng.random())
        known, kind = list(values), rng.randrange(7 if depth < 2 else 5)

        def inner(seed, count, *states, known=known):
            return generated(seed, library, [*states, *states, *known[-3:]], count, depth + 1)

        if kind == 0:
            values.append(a * 3 + b)
        elif kind in (1, 2):
            values.append(library.scatter_elements(a, library.constant([rng.randrange(4)]), library.gather(b, [0])))
        elif kind == 3:
            values.append(library.reshape(library.reshape(a, (2, 2)), (4,)))
        elif kind == 4:
            size = library.data_size(library.reduce_sum(a) % 5, 4, f"n{int(left * 1e12)}")
            values.append(b + library.reduce_sum(library.arange(size)))
        elif kind == 5:
            sides = (lambda seed=seed, inner=inner: inner(seed, 2) for seed in (left, right))
            values += library.cond(library.reduce_sum(a) % 2 > 0, *sides)
        else:
            trips = rng.randrange(4)
            values += library.while_loop(
                lambda i, *_, trips=trips: i < trips,
                lambda i, *states, seed=left, inner=inner: [i + 1, *inner(seed, 3, *states)],
                [library.constant(0), a, b, rng.choice(values)],
            )[1:]
    return [rng.choice(values[-5:]) for _ in range(count)]


class Traced:
    def __getattr__(self, name):
        return (lambda x, at: ops.gather(x, ops.constant(at))) if name == "gather" else getattr(ops, name)


@pytest.mark.parametrize("seed", range(12 * SCALE))
def test_generated_control_flow_keeps_value_semantics(seed):
    names, arrays = "abc", list(np.random.default_rng(seed).integers(0, 99, (3, 4)))
    tensors = [te.placeholder((4,), "int64", name) for name in names]
    aliases = dict(zip(random.Random(seed).sample("xyz", seed % 4), names, strict=False))
    outputs = dict(zip("xyz", generated(seed, Traced(), tensors, 3), strict=True))
    graph = Graph.of(tensors, outputs, aliases=aliases)
    assert refcomp.parse(str(graph)) == graph
    wanted = generated(seed, Eager, arrays, 3)
    kernel = refcomp.build(graph, "cpu" if seed % 3 == 0 else "interp")
    for each in (kernel, kernel, refcomp.build(refcomp.parse(str(kernel.program)), "interp")):
        given = dict(zip(names, map(np.copy, arrays), strict=True))
        results = dict(zip("xyz", each(*given.values()), strict=True))
        np.testing.assert_array_equal(list(results.values()), wanted)
        for name, array in zip(names, arrays, strict=True):
            replaced = [results[y] for y, x in aliases.items() if x == name]
            assert given[name] is replaced[0] if replaced else np.array_equal(given[name], array)


def cache_step(length):
    cache, at, row = te.placeholder((length, 64), name="past"), te.placeholder((1,), "int64", "at"), np.ones(64, "f")
    present = ops.scatter_nd(cache, at, row)
    return Graph.of(
        [cache, at], {"present": present, "first": ops.gather(present, at - 1)}, aliases={"present": "past"}
    )


def test_a_cache_is_updated_in_place_and_nothing_of_its_size_is_allocated():
    kernel, cache = refcomp.build(cache_step(1 << 14)), np.zeros((1 << 14, 64), np.float32)
    kernel(cache, np.array([1]))
    tracemalloc.start()
    present, first = kernel(cache, np.array([2]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert present is cache and cache.sum(1)[:4].tolist() == [0, 64, 64, 0] and first.sum() == 64
    assert peak < cache.nbytes / 16 and kernel.variant.executable.plan.arena_bytes < cache.nbytes / 16
    assert "copy" not in str(kernel.program)


def test_an_aliased_input_is_checked_as_an_output_is():
    kernel, wide = refcomp.build(cache_step(4)), np.zeros((4, 128), np.float32)
    assert kernel(wide[:, ::2], np.array([3]))[0].base is wide and wide.sum() == wide[3, ::2].sum() == 64
    with pytest.raises(Error, match="read-only"):
        kernel(np.broadcast_to(np.float32(0), (4, 64)), np.array([3]))


@pytest.mark.parametrize("aliases", [{"y": "z"}, {"z": "x"}, {"short": "x"}, {"y": "x", "twin": "x"}])
def test_an_alias_that_cannot_hold_is_refused(aliases):
    x = te.placeholder((4,), name="x")
    with pytest.raises(InvalidProgram, match="alias"):
        Graph.of(x, {"y": -x, "twin": x + 1, "short": ops.reduce_sum(x)}, aliases=aliases)


@pytest.mark.parametrize("target", ["interp", "cpu", "cortex-m7"])
def test_a_size_past_its_bound_traps_and_the_kernel_stays_usable(target):
    count = te.placeholder((), "int64", "count")
    kernel = refcomp.build(Graph.of(count, ops.arange(ops.data_size(count, 5, "n"))), target)
    for wrong in (6, -1, 1 << 40):
        with pytest.raises(Trap, match=f"n is {wrong}, outside its range of 0 to 5"):
            kernel(wrong)
        assert kernel(5).tolist() == [0, 1, 2, 3, 4] and kernel(2).tolist() == [0, 1]


def test_two_sizes_may_not_share_a_name():
    a, b = (te.placeholder((), "int64", name) for name in "ab")
    with pytest.raises(InvalidProgram, match="name of its own"):
        Graph.of([a, b], [ops.arange(ops.data_size(a, 5)), ops.arange(ops.data_size(b, 5))])


def triangle(step=1):
    n = te.placeholder((), "int64", "n")

    def row(i, total):
        return [i + 1, ops.while_loop(lambda j, _: j < i, lambda j, sum: [j + 1, sum + step], [0 * i, total])[1]]

    return Graph.of(n, ops.while_loop(lambda i, _: i < n, row, [0 * n, 0 * n])[1])


@pytest.mark.parametrize(("target", "n"), [("cpu", 3000), ("cortex-m7", 250)])
def test_nested_loops_are_native_and_go_on_where_they_suspended(target, n):
    kernel, checkpoints = refcomp.build(triangle(), target), []
    token = refcomp.support.cancellation.CHECKPOINT.set(lambda: checkpoints.append(None))
    try:
        assert kernel(n) == n * (n - 1) // 2
    finally:
        refcomp.support.cancellation.CHECKPOINT.reset(token)
    assert sum(isinstance(step, Loop) for step in flattened(kernel.variant.executable.plan.steps)) == 2
    assert 2 < len(checkpoints) < 100


def test_verify_compares_loops():
    assert refcomp.verify(triangle(), triangle(2)).status == "different"
    assert refcomp.verify(triangle(), refcomp.lower(triangle())).status == "tested"


ENDLESS = """
import refcomp
from refcomp import Graph, ops, te
x = te.placeholder((), "int64", "x")
kernel = refcomp.build(Graph.of(x, ops.while_loop(lambda y: y > 0, lambda y: y * y, x)))
started = lambda: print("running", flush=True)
refcomp.support.cancellation.CHECKPOINT.set(started)
try:
    kernel(1)
except KeyboardInterrupt:
    print("stopped", kernel(0))
"""


def test_ctrl_c_stops_an_endless_loop():
    with subprocess.Popen([sys.executable, "-c", ENDLESS], stdout=subprocess.PIPE, text=True) as process:
        try:
            for _ in range(3):  # all but the first come from a loop that has suspended
                assert process.stdout.readline() == "running\n"
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[0].endswith("stopped 0\n")
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("aliases", "source", "reason"), [('"y", "a"', "a", "must read 'y' and not 'a'"), ('"y"', "y", "must be pairs")]
)
def test_a_func_whose_alias_could_change_its_result_is_refused(aliases, source, reason):
    with pytest.raises(Error, match=reason):
        refcomp.parse(f"""
@R.function
def main(x: R.Tensor((4,), "float32")):
    @T.prim_func
    def reverse(a: T.Buffer((4,), "float32"), y: T.Buffer((4,), "float32")):
        T.func_attr({{"aliases": [{aliases}]}})
        for i in range(4):
            y[i] = {source}[3 - i]

    r = reverse(x)
    return [r]
""")

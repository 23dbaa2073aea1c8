"""Layout, fusion, folding and the memory plan: what they make, that it is right, and that their faults are seen."""

import math
import os
import random
import re
import shlex
from dataclasses import replace

import numpy as np
import pytest

import refcomp
from refcomp import CompilerBug, Graph, Trap, ops, te
from refcomp.driver import packing
from refcomp.graph import expansions, fusion, layout
from refcomp.graph.checks import replay_once
from refcomp.graph.folding import hoist
from refcomp.graph.memory import plan_memory
from refcomp.jit_cpu.backend import CpuBackend
from refcomp.runtime import variant
from refcomp.spec.backend import Slot
from refcomp.spec.expr import Op
from refcomp.spec.node import rewrite
from refcomp.spec.tensor import Data
from refcomp.tools.cli import main

SCALE = int(os.environ.get("REFCOMP_TEST_SCALE", "1"))


def kernels(inputs, outputs):
    """The names of the kernels that run at each call."""
    lowered = refcomp.lower(Graph.of(inputs, outputs), "interp")
    return [node.callee.name for node in lowered.nodes if not isinstance(node.callee, str)]


def weights(*shape):
    return ops.constant(np.random.default_rng(math.prod(shape)).integers(-3, 4, shape), "float32")


def conv_channels_first(x, weight):
    y = ops.conv(ops.transpose(x, (0, 2, 3, 1)), weight, pads=[(1, 1), (1, 1)])
    return ops.transpose(y, (0, 3, 1, 2))


class Drawn:
    """A random graph in int64, where every order of summing agrees, with NumPy's value beside each tensor."""

    def __init__(self, seed):
        self.random, self.arrays = random.Random(seed), np.random.default_rng(seed)
        self.feeds, self.pairs = {}, []
        self.pairs.append(self.leaf([self.random.choice([1, 2, 3, 4, 6]) for _ in range(self.random.randint(2, 4))], 1))
        moves = [self.transpose, self.reshape, self.binary, self.binary, self.reduce, self.matmul, self.pool, self.cut]
        for _ in range(self.random.randint(3, 14)):
            self.pairs.append(self.random.choice(moves)(*self.random.choice(self.pairs[-3:])))
        self.outputs = [self.pairs[-1], *self.random.sample(self.pairs, self.random.randint(0, 2))]

    def leaf(self, shape, share_of_inputs=0.5):
        array = self.arrays.integers(-3, 4, shape)
        if self.random.random() >= share_of_inputs:
            return ops.constant(array), array
        self.feeds[tensor := te.placeholder(tuple(shape), "int64", f"x{len(self.feeds)}")] = array
        return tensor, array

    def transpose(self, x, a):
        order = self.random.sample(range(a.ndim), a.ndim)
        return ops.transpose(x, order), a.transpose(order)

    def reshape(self, x, a):
        shape, at = list(a.shape), self.random.randrange(a.ndim)
        halves = [[2, shape[at] // 2], [shape[at] // 2, 2]] * (shape[at] % 2 == 0 and a.ndim < 5)
        options = [shape[:at] + parts + shape[at + 1 :] for parts in halves]
        options += [[*shape[:at], math.prod(shape[at : at + 2]), *shape[at + 2 :]], [1, -1], shape[::-1]]
        return ops.reshape(x, shape := self.random.choice(options)), a.reshape(shape)

    def binary(self, x, a):
        fits = [
            (y, b) for y, b in self.pairs if b.ndim == a.ndim and all(map(lambda m, n: m in (1, n), b.shape, a.shape))
        ]
        other = self.leaf([self.random.choice([1, n]) for n in a.shape[self.random.randint(0, a.ndim) :]])
        (y, b), name = (
            self.random.choice([*fits, other]),
            self.random.choice(["add", "subtract", "multiply", "maximum"]),
        )
        return getattr(ops, name)(x, y), getattr(np, name)(a, b)

    def reduce(self, x, a):
        axis, (ours, numpys) = (
            self.random.choice([-1, -1, 0]),
            self.random.choice([(ops.reduce_sum, np.sum), (ops.reduce_max, np.max)]),
        )
        y, b = ours(x, axis, True), numpys(a, axis, keepdims=True)
        return self.random.choice([(y, b), (x - y, a - b)])

    def matmul(self, x, a):
        y, b = self.leaf([a.shape[-1], self.random.choice([1, 3, a.shape[-1]])])
        return x @ y, a @ b

    def pool(self, x, a):
        if a.ndim < 3:
            return -x, -a
        y = ops.max_pool(
            ops.transpose(x, (0, *range(2, a.ndim), 1)),
            [2] + [1] * (a.ndim - 3),
            pads=[(0, 1)] + [(0, 0)] * (a.ndim - 3),
        )
        shifted = np.concatenate([a[:, :, 1:], a[:, :, -1:]], 2)
        return ops.transpose(y, (0, a.ndim - 1, *range(1, a.ndim - 1))), np.maximum(a, shifted)

    def cut(self, x, a):
        axis = self.random.randrange(a.ndim)
        widths = [(1, 0) if at == axis else (0, 0) for at in range(a.ndim)]
        places = self.arrays.integers(-a.shape[axis], a.shape[axis], 2)
        options = [(ops.concat([x, -x], axis), np.concatenate([a, -a], axis)), (ops.pad(x, widths), np.pad(a, widths))]
        return self.random.choice([*options, (ops.gather(x, places, axis), a.take(places, axis))])


@pytest.mark.parametrize(
    ("target", "check", "count"), [("interp", False, 120), ("interp", True, 12), ("cpu", False, 12)]
)
def test_random_graphs_give_numpys_values(target, check, count):
    for seed in range(1000 * count, 1000 * count + count * SCALE):
        drawn = Drawn(seed)
        graph = Graph.of(list(drawn.feeds), [tensor for tensor, _ in drawn.outputs])
        assert refcomp.parse(str(graph)) == graph
        results = refcomp.build(graph, target, check=check)(*drawn.feeds.values())
        for got, (_, want) in zip(results if len(drawn.outputs) > 1 else [results], drawn.outputs, strict=True):
            np.testing.assert_array_equal(got, want, f"seed {seed}", strict=True)


def test_a_matmul_takes_its_bias_activation_and_residual_and_rows_are_one_kernel():
    x = te.placeholder((4, 8), name="x")
    y = ops.gelu(x @ weights(8, 8) + weights(8)) + x
    assert len(kernels(x, y)) == 1
    assert len(kernels(x, ops.softmax(y))) == len(kernels(x, ops.layer_norm(y, weights(8), 1))) == 2


def test_the_narrowest_tensor_is_the_one_stored_between_two_matmuls():
    x = te.placeholder((4, 8), name="x")
    first, second = ((x @ (weights(8, 8) + n)).astype("int8").astype("int32") * 3 for n in range(2))
    lowered = refcomp.lower(Graph.of(x, first + second), "interp")
    assert [str(node.results[0].dtype) for node in lowered.nodes] == ["int8", "int32"]


def test_a_result_with_two_readers_is_computed_once():
    x = te.placeholder((4, 8), name="x")
    shared = ops.exp(x)
    assert len(kernels(x, [shared @ weights(8, 3), shared @ weights(8, 5)])) == 3


def test_channels_stay_last_between_convolutions():
    x = te.placeholder((1, 3, 6, 6), name="x")
    first = ops.relu(conv_channels_first(x, weights(3, 3, 3, 4)) + weights(4, 1, 1))
    second = conv_channels_first(ops.concat([first, first * 2], 1), weights(3, 3, 8, 4)) + first
    tokens = ops.transpose(ops.reshape(second, (1, 4, 36)), (0, 2, 1))
    assert ["transpose" in name for name in kernels(x, tokens + 1)] == [True, False, False, False]


def test_work_on_constants_is_done_at_build_time():
    x, w = te.placeholder((2, 3), name="x"), np.arange(12, dtype=np.float32).reshape(4, 3)
    kernel = refcomp.build(Graph.of(x, x @ ops.transpose(ops.constant(w) * 2)), "interp")
    assert [data.array.tolist() for _, data in kernel.program.constants] == [(w.T * 2).tolist()]
    assert len(kernel.program.nodes) == 1


def test_a_broadcast_constant_is_not_stored_at_full_size():
    x = te.placeholder((1024, 1024), name="x")
    lowered = refcomp.lower(Graph.of(x, x + ops.expand(weights(1024), (1024, 1024))), "interp")
    assert [data.array.size for _, data in lowered.constants] == [1024]


PACKS = """
@T.prim_func
def packs(A: T.Buffer((2, 3), "int32"), W: T.Buffer((3, 2), "int32"), C: T.Buffer((2, 3), "int32")):
    P = T.alloc_buffer((2, 3), "int32")
    for i, j in T.grid(2, 3):
        P[i, j] = W[j, i]
    for i, j in T.grid(2, 3):
        C[i, j] = A[i, j] + P[i, j]
"""


def test_packing_leaves_a_kernel_only_if_it_reads_constants_alone():
    func = refcomp.parse(PACKS)
    assert [[param.name for param in part.params] for part in hoist(func, {"W"})] == [["W", "P"], ["P", "A", "C"]]
    assert hoist(func, {"A"}) is None
    assert hoist(refcomp.parse(PACKS.replace("C[i, j] = A", "P[i, j] = A")), {"W"}) is None


def test_a_chain_of_any_length_needs_room_for_two_tensors():
    x = y = te.placeholder((64, 64), name="x")
    for _ in range(12):
        y = y @ x
    assert plan_memory(refcomp.lower(Graph.of(x, y), "interp"), {})[0].arena_bytes == 2 * 64 * 64 * 4


def test_the_arena_is_no_larger_than_the_peak_where_tensors_grow():
    x = y = te.placeholder((64, 1), name="x")
    for width in (2, 3, 4, 5, 1):
        y = y @ weights(y.shape[1], width)
    assert plan_memory(refcomp.lower(Graph.of(x, y), "interp"), {})[0].arena_bytes == (4 + 5) * 64 * 4


@pytest.mark.parametrize("target", ["interp", "cpu"])
def test_fusion_loses_no_check_of_an_index(target):
    x, at = te.placeholder((8,), name="x"), te.placeholder((2,), "int64", "at")
    from_a_slice = ops.gather(ops.take_range(x, 0, 0, 4), at)
    then_dropped = ops.take_range(ops.gather(ops.take_range(x, 0, 0, 4), at) + 1, 0, 0, 1)
    fixed = [ops.gather(x, ops.constant(8)), ops.gather(ops.take_range(x, 0, 0, 4), ops.constant(5))]
    for y in (from_a_slice, then_dropped, *fixed):
        with pytest.raises(Trap):
            refcomp.build(Graph.of([x, at], y), target)(np.ones(8, np.float32), np.array([0, 5]))


def test_a_bias_that_is_an_input_is_widened_in_the_epilogue():
    x, bias = te.placeholder((9, 9), "float16", "x"), te.placeholder((9,), "float16", "bias")
    assert len(kernels([x, bias], ops.matmul(x, x, "float32") + bias.astype("float32"))) == 1


def two_layers():
    x = te.placeholder((2, 3, 3, 3), name="x")
    y = conv_channels_first(x, ops.transpose(weights(3, 3, 3, 3), (1, 0, 2, 3)))
    y = ops.concat([y, y + 1], 1) @ weights(3, 3) @ weights(3, 3) + ops.concat([y, x], 1)
    return Graph.of(x, ops.exp(y / 100) @ weights(3, 2)), np.random.default_rng(0).standard_normal((2, 3, 3, 3), "f")


def swap_operands(tree):
    return rewrite(
        tree, lambda node: node.but(args=node.args[::-1]) if isinstance(node, Op) and node.name == "div" else None
    )


def crowd_the_arena(*args):
    plan, constants = plan_memory(*args)
    slots = [tuple(Slot("arena", 0) if slot.space == "arena" else slot for slot in step.slots) for step in plan.steps]
    return replace(
        plan, steps=tuple(replace(step, slots=own) for step, own in zip(plan.steps, slots, strict=True))
    ), constants


FAULTS = {
    "moving a transpose past": (layout._Carrier, "below", lambda real: lambda *args: swap_parts(real(*args))),
    "fusion changed": (
        fusion,
        "_inlined",
        lambda real: lambda members: [replace(s, body=swap_operands(s.body)) for s in real(members)],
    ),
    "folding changed": (packing, "_made", lambda real: lambda *args: [Data.of(x.array + 1) for x in real(*args)]),
    "memory plan": (variant, "plan_memory", lambda real: crowd_the_arena),
}


def swap_parts(arguments):
    return (arguments[0][::-1], *arguments[1:]) if arguments and isinstance(arguments[0], tuple) else arguments


@pytest.mark.parametrize("message", FAULTS)
def test_check_catches_a_fault_planted_in_each_pass(message, monkeypatch):
    graph, x = two_layers()
    owner, name, spoil = FAULTS[message]
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    replay_once.cache_clear()
    with pytest.raises(CompilerBug, match=message):
        refcomp.build(graph, "interp", check=True)(x)


def test_check_names_the_first_kernel_that_differs_and_saves_a_reproducer(monkeypatch, tmp_path, capsys):
    x = te.placeholder((2, 3), name="x")
    graph = Graph.of(x, (((x @ weights(3, 3)) @ weights(3, 4)) / 7 @ weights(4, 2)) / 3)
    good = refcomp.build(graph, "cpu", check=True)
    good(np.ones((2, 3), np.float32))
    assert [bool(verdict) for verdict in good.verdicts] == [True] * 3

    def miscompile(self, plan, *rest):
        return real(self, replace(plan, steps=tuple(replace(s, func=swap_operands(s.func)) for s in plan.steps)), *rest)

    real = CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", miscompile)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(CompilerBug, match=r"kernel 2 of main, \w+ = matmul_divide\(") as caught:
        refcomp.build(graph, "cpu", check=True)(np.ones((2, 3), np.float32))
    command = shlex.split(re.search("To reproduce: refcomp (.*)", str(caught.value))[1])
    assert main(command) == 1
    assert "differs from the interpreter" in capsys.readouterr().err
    monkeypatch.setattr(CpuBackend, "compile", real)
    assert main(command) == 0


@pytest.mark.parametrize(("target", "strict"), [("interp", False), ("cpu", True)])
def test_attention_needs_no_room_for_its_scores_on_any_target(target, strict):
    q = te.placeholder((1 << 15, 8), "float16", "q")
    lowered = refcomp.lower(Graph.of(q, ops.attention(q, q, q, tile=(8, 8, 8))), target, strict=strict)
    assert plan_memory(lowered, {})[0].arena_bytes < 1 << 15


def test_check_catches_a_fault_planted_in_an_expansion(monkeypatch):
    x = te.placeholder((1, 4, 4, 2), name="x")
    real = expansions.EXPANSIONS[ops.winograd_conv]
    monkeypatch.setitem(expansions.EXPANSIONS, ops.winograd_conv, lambda *arguments: ops.flip(real(*arguments), 1))
    with pytest.raises(CompilerBug, match="the expansion of winograd_conv changed the meaning"):
        refcomp.build(Graph.of(x, ops.winograd_conv(x, weights(3, 3, 2, 2))), "interp", check=True)


def test_padding_joins_a_pool_by_what_it_does_and_a_slice_or_a_broadcast_does_not():
    x = te.placeholder((1, 6, 1), name="x")
    grown = [ops.pad(x, [(0, 0), (1, 2), (0, 0)], mode, ops.reduce_min(weights(2))) for mode in ("constant", "wrap")]
    others = ops.take_range(x, 1, 1, 4), ops.expand(x, (1, 6, 3)), ops.flip(x, 1)
    assert [len(kernels(x, ops.max_pool(y, [2]))) for y in (*grown, *others)] == [1, 1, 2, 2, 2]


@pytest.mark.parametrize("batch", [1, 2])
def test_tokens_that_become_an_image_keep_their_channels_last(batch):
    x = te.placeholder((batch, 12, 8), name="x")
    image = ops.reshape(ops.transpose(x, (0, 2, 1)), (batch, 8, 3, 4))
    y = ops.transpose(ops.upsample(ops.concat([image, ops.relu(image)], 1), 3, 2), (0, 2, 3, 1))
    moved = layout.carry_layouts(Graph.of(x, y), check=True)
    assert all(node.callee != "transpose" for node in moved.nodes)
    tokens = np.random.default_rng(0).standard_normal(x.shape, np.float32)
    want = np.concatenate([tokens, tokens.clip(0)], -1).reshape(batch, 3, 4, 16).repeat(2, 2)
    assert np.array_equal(refcomp.build(moved, "interp")(tokens), want)


def test_many_open_lengths_are_joined_in_a_tree():
    parts = [te.placeholder((te.var(f"n{at}"),), name=f"x{at}") for at in range(40)]
    lowered = refcomp.lower(Graph.of(parts, ops.concat(parts)), "interp")
    assert max(len(node.inputs) for node in lowered.nodes) <= 16
    arrays = [np.full(at % 3, at, np.float32) for at in range(40)]
    assert np.array_equal(refcomp.build(lowered, "interp")(*arrays), np.concatenate(arrays))

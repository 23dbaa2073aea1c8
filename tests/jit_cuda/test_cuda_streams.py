"""Calls on torch's and CuPy's streams, and under CUDA graph capture. All but the first need a GPU."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refcomp
from refcomp import Graph, ops, te
from refcomp.jit_cuda.target import cupy
from tests.cuda_support import func, needs_gpu, run, whole_numbers

LONG = 400_000_000
"""The cycles of earlier work on a stream: a fifth of a second."""
X = te.placeholder((4096,), name="x")


def picking(columns, target="cuda"):
    x = te.placeholder((64, 8), name="x")
    return refcomp.build(Graph.of(x, ops.gather(x, ops.constant(np.array(columns)), 1)), target)


def test_constant_indices_need_a_guard_only_if_one_is_out_of_range():
    kernel, x = picking([5, 0, 7, -2]), whole_numbers((64, 8))
    assert "atomicCAS(status" not in kernel.source and "atomicCAS(status" in picking([5, 8]).source
    np.testing.assert_array_equal(run(kernel, x), x[:, [5, 0, 7, -2]])
    with pytest.raises(refcomp.Trap, match="out of bounds"):
        picking([5, 8], "cpu")(x)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["func", "graph"])
def double(request):
    return refcomp.build(te.create_prim_func([X, X * 2]) if request.param == "func" else Graph.of(X, X * 2), "cuda")


def with_weights(seed):
    """A kernel with constants, working memory and several launches, and what it computes."""
    w, x = whole_numbers((64, 64), seed=seed), te.placeholder((64, 64), name="x")
    y = ops.reduce_max(x @ ops.constant(w) @ ops.constant(w), 0)
    return refcomp.build(Graph.of(x, y), "cuda"), lambda a: (a @ w @ w).max(0)


@needs_gpu
def test_tensors_give_tensors_in_the_order_of_their_stream(torch, double):
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in (1.0, 10.0, 100.0):
            torch.cuda._sleep(LONG)
            y = double(double(torch.full(X.shape, value, device="cuda")))
            assert isinstance(y, torch.Tensor) and (cupy().from_dlpack(y).get() == 4 * value).all()


@needs_gpu
def test_a_result_that_is_recorded_on_another_stream_is_not_reused_early(torch, double):
    x, stream = torch.ones(X.shape, device="cuda"), torch.cuda.Stream()
    y, other = double(x), x * 50
    (y + 1).sum().item()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(LONG)
        late = y + 1
    y.record_stream(stream)
    del y
    later = [double(other) for _ in range(4)]
    torch.cuda.synchronize()
    assert (late == 3).all() and (later[0] == 100).all()


@needs_gpu
def test_a_cupy_array_among_tensors_is_ordered_with_its_own_stream(torch):
    cp, y = cupy(), te.placeholder(X.shape, name="y")
    add, slow = refcomp.build(Graph.of([X, y], X + y), "cuda"), cp.cuda.Stream(non_blocking=True)
    for value in (1.0, 10.0, 100.0):
        with torch.cuda.stream(torch.cuda.ExternalStream(slow.ptr)):
            torch.cuda._sleep(LONG)
        with slow:
            assert (add(torch.ones(X.shape, device="cuda"), cp.full(X.shape, value, "float32")) == value + 1).all()


@needs_gpu
def test_a_queued_call_outlives_its_kernel(torch):
    a = whole_numbers((64, 64))
    (first, answer), (second, _), x = with_weights(1), with_weights(2), torch.from_numpy(a).cuda()
    first(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(4 * LONG)
        y = first(x)
    del first
    gc.collect()
    second(x)
    torch.cuda.synchronize()
    np.testing.assert_array_equal(y.cpu().numpy(), answer(a))


@needs_gpu
def test_captured_calls_have_their_own_results(torch, double):
    x, z, graph = torch.ones(X.shape, device="cuda"), torch.ones(X.shape, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # with no call before it
        first, second = torch.from_dlpack(double(x)) + 1, double(z)
    later = double(x)
    x.fill_(3), z.fill_(5), graph.replay()
    assert (first == 7).all() and (second == 10).all() and (later == 2).all()


@needs_gpu
def test_a_graph_keeps_its_kernel_alive_and_no_longer(torch):
    (kernel, answer), a = with_weights(1), whole_numbers((64, 64))
    x, graph = torch.zeros(64, 64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = kernel(x)
    alive = weakref.ref(kernel.variant.executable)
    del kernel
    gc.collect()
    (other := with_weights(2)[0])(x)
    x.copy_(torch.from_numpy(a)), graph.replay()
    np.testing.assert_array_equal(y.cpu().numpy(), answer(a))
    assert alive()
    del graph
    for _ in range(20):  # the driver tells of it on a thread of its own
        torch.cuda._sleep(LONG // 40), torch.cuda.synchronize(), other(x), gc.collect()
    assert not alive()


@needs_gpu
def test_cupys_capture_keeps_all_the_memory_of_a_call():
    cp, (kernel, answer), a = cupy(), with_weights(1), whole_numbers((64, 64))
    with cp.cuda.Stream(non_blocking=True) as stream:
        x = cp.zeros((64, 64), "float32")
        stream.begin_capture()
        kernel(x)
        y = kernel(x)
        graph = stream.end_capture()
        later = [cp.full(n, 7, "float32") for n in (64, 4096, 8192) for _ in range(8)]
        x.set(a), graph.launch()
        np.testing.assert_array_equal(y.get(), answer(a))
        assert all((each == 7).all() for each in later)


@needs_gpu
def test_a_replay_that_traps_gives_nan_and_the_next_call_says_why(torch):
    ids = te.placeholder((16,), "int64", "ids")
    kernel, graph = refcomp.build(Graph.of([X, ids], ops.gather(X, ids, 0)), "cuda"), torch.cuda.CUDAGraph()
    table, wanted = torch.randn(X.shape, device="cuda"), torch.arange(16, device="cuda")
    with torch.cuda.graph(graph):
        rows = kernel(table, wanted)
    for last in (100, 4096, 200):
        wanted[-1] = last
        graph.replay()
        assert rows.isnan().all() if last == 4096 else rows.equal(table[wanted])
    with pytest.warns(RuntimeWarning, match="an earlier replay of a CUDA graph trapped.*out of bounds"):
        assert kernel(table, wanted).equal(table[wanted])


def looking_up():
    ids = te.placeholder((16,), "int64", "ids")
    return refcomp.build(Graph.of([X, ids], ops.gather(X, ids, 0) * 2), "cuda")


@needs_gpu
@pytest.mark.parametrize("calls_before", [1, 4])
def test_a_call_that_may_trap_does_not_wait_and_its_trap_is_raised_later(torch, calls_before):
    kernel, table, good = looking_up(), torch.randn(X.shape, device="cuda"), torch.arange(16, device="cuda")
    bad = good + 4090
    for _ in range(calls_before):
        kernel(table, good)
    torch.cuda._sleep(LONG)
    (earlier := torch.cuda.Event()).record()
    spoiled, rows = kernel(table, bad), kernel(table, good)
    assert not earlier.query()
    assert spoiled.isnan().all() and rows.equal(table[:16] * 2)
    with pytest.raises(refcomp.Trap, match=r"an earlier call .* an index into x .*is out of bounds"):
        kernel(table, good)
    assert kernel(table, good).equal(rows)
    kernel(table, bad)
    with pytest.raises(refcomp.Trap, match="out of bounds"):
        kernel.synchronize()
    kernel.synchronize()


@needs_gpu
def test_a_late_trap_goes_to_the_thread_that_called():
    kernel, cp = looking_up(), cupy()
    table, good = cp.ones(X.shape, "float32"), cp.arange(16)
    assert cp.isnan(kernel(table, good + 4090)).all()
    with ThreadPoolExecutor(1) as pool:
        assert (pool.submit(kernel, table, good).result() == 2).all()
    with pytest.raises(refcomp.Trap, match="out of bounds"):
        kernel.synchronize()


@needs_gpu
def test_a_late_trap_keeps_what_the_call_does_not_write():
    params = 'A: T.Buffer((2,), "int64"), B: T.Buffer((4,), "int64")'
    kernel, cp = refcomp.build(func(params, "for i in range(2):\n    B[A[i]] = T.int64(7)"), "cuda"), cupy()
    kernel(cp.array([1, 9]), kept := cp.arange(4))
    assert kept.tolist() == [0, 7, 2, 3]
    with pytest.raises(refcomp.Trap, match="out of bounds"):
        kernel.synchronize()


@needs_gpu
def test_a_trap_that_no_call_raised_is_printed_at_exit():
    script = (
        "import cupy; from tests.jit_cuda.test_cuda_streams import looking_up\n"
        "looking_up()(cupy.ones(4096, 'f'), cupy.arange(16) + 4090)"
    )
    assert "out of bounds" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr


@needs_gpu
def test_what_cannot_be_captured_is_refused_and_spoils_nothing(torch):
    y = te.placeholder(X.shape, name="y")
    add, checked = (refcomp.build(Graph.of([X, y], X + y), "cuda", check=check) for check in (False, True))
    x, on_cupy, graph = torch.ones(X.shape, device="cuda"), cupy().ones(X.shape, "float32"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for kernel, arguments, reason in (
            (add, (x, np.ones(X.shape, "float32")), "cannot copy an argument from the host"),
            (add, (on_cupy, on_cupy), "would be left out"),
            (checked, (x, x), "cannot copy a value to the host"),
        ):
            with pytest.raises(refcomp.Error, match=reason):
                kernel(*arguments)
        total = add(x, x)
    x.fill_(4), graph.replay()
    assert (total == 8).all()


@needs_gpu
def test_a_repeated_call_takes_tensors_of_every_kind_as_the_first_does(torch, double):
    whole = torch.arange(2 * 4096 + 1, device="cuda", dtype=torch.float32)
    plain = whole[:4096]
    for x in (whole[1:4097], whole[:-1:2], plain[:1].expand(4096), plain.cpu(), whole[4096:-1]):
        kept = [double(plain) for _ in range(3)]
        assert torch.equal(torch.as_tensor(double(x)).cpu(), 2 * x.cpu())
        assert all(torch.equal(y, 2 * plain) for y in kept)
    for x in (plain[:-4], plain.int(), plain.clone().requires_grad_()):
        double(plain), double(plain)
        with pytest.raises(refcomp.Error):
            double(x)


@needs_gpu
def test_a_repeated_call_whose_output_overlaps_its_input(torch):
    flip = refcomp.build(te.create_prim_func([X, te.compute(X.shape, lambda i: X[4095 - i])]), "cuda")
    whole, y = torch.arange(8192, device="cuda", dtype=torch.float32), torch.empty(4096, device="cuda")
    assert all(flip(whole[:4096], y) is y for _ in range(3))
    want = whole[:4096].flip(0)
    assert torch.equal(y, want) and torch.equal(flip(whole[:4096], whole[64:4160]), want)


@needs_gpu
def test_repeated_calls_with_weights_on_several_streams(torch):
    kernel, reference = with_weights(3)
    for seed, stream in enumerate([torch.cuda.Stream(), torch.cuda.Stream()] * 4):
        with torch.cuda.stream(stream):
            y = kernel(torch.from_numpy(x := whole_numbers((64, 64), seed=seed)).cuda())
            np.testing.assert_array_equal(y.cpu().numpy(), reference(x))

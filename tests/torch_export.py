"""The reader of ATen graphs against eager torch: exported programs, and rules that OpInfo's samples do not reach."""

import math
import pickle
from operator import attrgetter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import refcomp
from refcomp.driver.compiler import Compiler
from refcomp.driver.pipeline import fused
from refcomp.frontend.torch import decompositions, read, refusal
from refcomp.frontend.torch.readers import READERS
from refcomp.spec.ir import Func
from refcomp.torch import from_exported_program

aten = torch.ops.aten
EXTREMES = torch.tensor([0.0, -0.0, 1, -1, 0.1, -2.5, 7, 1e-30, -1e10, math.inf, -math.inf, math.nan])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Call(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, *x):
        return self.function(*x, **self.parts)


def exported(model, *x, dims=None):
    return from_exported_program(export(model, x, dynamic_shapes=dims and ([dims] if type(model) is Call else dims)))


def traced(function, *x):
    return make_fx(function, decompositions(), tracing_mode="fake")(*x)


def assert_agrees(kernel, model, *x, tolerance=1e-5):
    got = kernel.run(kernel.bind(*(each.clone().numpy() for each in x)))
    for y, want in zip(got, tree_leaves(model(*x)), strict=True):
        torch.testing.assert_close(torch.from_numpy(y), want, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_reads(function, *x, tolerance=1e-5):
    assert_agrees(refcomp.build(read(traced(function, *x), {}), "interp"), function, *x, tolerance=tolerance)


def test_every_reader_is_of_an_overload():
    def exists(name):
        space, _, rest = name.partition(".") if name.startswith(("prims.", "higher_order.")) else ("aten", "", name)
        return bool(attrgetter(rest)(getattr(torch.ops, space)))

    assert all(map(exists, READERS))


def test_a_refusal_names_the_operator_and_the_cause():
    def function(x):
        return torch.fft.rfft(x).abs(), F.dropout(x, 0.5), torch.linalg.det(x), x.sin()

    reasons = list(filter(None, map(refusal, traced(function, torch.ones(40, 40)).graph.nodes)))
    assert "aten._fft_r2c.default: this operator is not supported" in reasons
    assert "aten.abs.default: torch.complex64 is not supported" in reasons
    assert "aten._linalg_det.default: only matrices of up to 32 rows are supported" in reasons
    assert not any("sin" in reason for reason in reasons)
    with pytest.raises(refcomp.InvalidProgram, match=r"aten._fft_r2c.*aten.rand_like"):
        exported(Call(lambda x: torch.fft.rfft(x).real + torch.rand_like(x[:1])), torch.ones(4))


def test_promotion():
    def function(half, whole, byte, flag, lone):
        return (
            *(half * 1e-7 * 65536.0, half + lone, half + whole, whole / 2, whole * 0.5, whole + lone, whole > 2.5),
            *(byte + 200, byte - 3, byte < whole, -byte, byte.sum(), (half * 100).to(torch.uint8), byte**3),
            *(flag + flag, flag * flag, flag + 1, flag.sum(), flag.cumsum(0), torch.where(flag, half, 3), ~flag),
        )

    half, whole = torch.tensor([0.1, -2, 3], dtype=torch.float16), torch.tensor([-7, 2, 3])
    byte, flag = torch.tensor([0, 100, 255], dtype=torch.uint8), torch.tensor([True, False, True])
    assert_reads(function, half, whole, byte, flag, torch.tensor(0.3, dtype=torch.float64), tolerance=0)


def test_division_and_nan():
    def divisions(x, y):
        return x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")

    def floats(x, y):
        signs = torch.ones(()).copysign((x % y).nan_to_num()), x.sign(), x.signbit()
        return *signs, x.atan2(y), x.hypot(y), x.nextafter(y), x.fmax(y), x.maximum(y), x.clamp(y), x**y, x**0.5

    assert_reads(divisions, torch.arange(-7, 8)[:, None], torch.tensor([-3, -1, 2, 5]))
    assert_reads(divisions, EXTREMES[:, None], EXTREMES[EXTREMES != 1e-30])
    assert_reads(floats, EXTREMES[:, None], EXTREMES[EXTREMES != 1e-30])
    assert_reads(lambda x: (*x.sort(stable=True), *x.cummax(0), *x.median(0), x.nanmedian(), x.argmin()), EXTREMES)


@pytest.mark.parametrize(
    "function, bad",
    [
        (lambda x, at: F.embedding(at, x), -1),
        (lambda x, at: x.gather(0, at[None]), -1),
        (lambda x, at: x.index_copy(0, at, x[:1]), -1),
        (lambda x, at: x[at], 3),
        (lambda x, at: x[:, at], -4),
        (lambda x, at: x.index_put([torch.arange(3) < at], x[:2]), 1),
        (lambda x, at: x.long() // at, 0),
        (lambda x, at: torch.linalg.inv(x * at), 0),
    ],
)
def test_what_eager_refuses_is_a_trap(function, bad):
    x, good, bad = torch.randn(3, 3), torch.tensor([2]), torch.tensor([bad])
    kernel = refcomp.build(exported(Call(function), x, good), "cpu")
    assert_agrees(kernel, function, x, good, tolerance=1e-4)
    with pytest.raises((IndexError, RuntimeError)):
        function(x, bad)
    with pytest.raises(refcomp.Trap):
        kernel(x.numpy(), bad.numpy())


def test_as_strided_reaches_the_storage_behind_a_view():
    def function(x):
        y = x.t() + 1
        return y[1:].as_strided((2, 2), (3, 1)), y[:, 2].as_strided((4,), (2,), 1), x.as_strided((2, 3), (1, 2))

    assert_reads(function, torch.randn(4, 5))
    *_, beyond, _ = traced(lambda x: x.as_strided((4,), (2,)), torch.randn(9)[:4]).graph.nodes
    assert "storage" in refusal(beyond)


@pytest.mark.parametrize("rank", [3, 4])
def test_a_row_that_sees_no_key_is_zero(rank):
    mask = torch.rand(5, 6) < 0.6
    mask[2] = False
    q, k, v = (torch.randn(2, 2, n, 8)[(0,) * (4 - rank)] for n in (5, 6, 6))
    assert_reads(F.scaled_dot_product_attention, q, k, v, mask)


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v, mask: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True),
        lambda q, k, v, mask: aten._scaled_dot_product_efficient_attention(q, k, v, mask.expand(1, 2, 8, 8), False),
        lambda q, k, v, mask: aten._scaled_dot_product_cudnn_attention(q, k, v, mask, False),
    ],
)
def test_the_attention_of_a_gpu_is_fused(attend):
    q, k, v = (torch.randn(1, 2, 8, 64).half() for _ in range(3))
    mask = torch.full((8, 8), -math.inf).triu(1).half()
    graph = read(traced(lambda *x: attend(*x)[0], q, k, v, mask), {})
    assert fused(graph, Compiler.create("cuda -arch=sm_90a"))[2]["attention"] == 1
    kernel = refcomp.build(graph, "interp")
    assert_agrees(kernel, F.scaled_dot_product_attention, q, k, v, mask, tolerance=2e-3)


def test_no_view_parts_a_linear_layer_from_its_epilogue():
    def block(x, w, bias):
        return x + F.gelu(F.linear(x, w, bias))

    graph = read(traced(block, torch.randn(2, 5, 32), torch.randn(32, 32), torch.randn(32)), {})
    assert [type(node.callee) for node in fused(graph, Compiler.create("cpu"))[0].nodes] == [Func]


def test_inputs_and_outputs_have_the_users_names():
    class Named(nn.Module):
        def forward(self, pixels, times, *, shift):
            return {"scaled": pixels * times, "rest": (pixels + shift, None, pixels)}

    graph = from_exported_program(export(Named(), (torch.ones(2), 3), {"shift": torch.ones(2)}))
    assert (graph.input_names, graph.output_names) == (("pixels", "shift"), ("scaled", "rest", "rest_1"))
    got = refcomp.build(graph, "interp")(pixels=np.float32([1, 2]), shift=np.float32([5, 7]))
    assert np.array(got).tolist() == [[3, 6], [6, 9], [1, 2]]


def test_what_a_model_changes_is_updated_in_place():
    def step(x, total, norm):
        total[1:] += x.sum(0)[1:]
        return norm(x)

    model, x, total = Call(step, norm=nn.BatchNorm1d(3)), torch.randn(4, 3), torch.ones(3)
    kernel = refcomp.build(exported(model, x, total.clone()), "cpu")
    state = {"x_1": total, **dict(model.named_buffers())}
    arrays = {name: tensor.clone().numpy() for name, tensor in state.items()}
    for _ in range(2):
        np.testing.assert_allclose(kernel(x.numpy(), **arrays)[0], model(x, total), atol=1e-5)
    for name, tensor in state.items():
        np.testing.assert_allclose(arrays[name], tensor, atol=1e-5)


def test_sizes_stay_symbolic():
    def function(x, y):
        n, joined = x.shape[0], torch.cat([x, y]).cumsum(0)
        return joined[1::2] / math.sqrt(2) * n, x.reshape(-1)[: n // 2], y[-n:] * n**-0.5, F.pad(x, (0, 0, n, 1))

    n = Dim("n", max=100)
    graph = exported(Call(function), torch.randn(6, 3), torch.randn(12, 3), dims=({0: Dim.AUTO}, {0: Dim.AUTO}))
    kernel = refcomp.build(graph, "interp")
    for size in (4, 7, 9):
        assert_agrees(kernel, function, torch.randn(size, 3), torch.randn(size + 5, 3))
    derived = exported(Call(lambda x: x.view(-1, 2).sum(1)), torch.ones(8), dims=({0: 2 * n},))
    assert refcomp.build(derived, "interp")(np.ones(6, np.float32)).tolist() == [2, 2, 2]


def test_a_size_of_one_that_a_kernel_reads():
    def function(x):
        return x * (x.shape[0] / 3)

    kernel = refcomp.build(exported(Call(function), torch.ones(4), dims=({0: Dim("n")},)), "cpu")
    for size in (1, 5, 0):
        assert_agrees(kernel, function, torch.randn(size))


def test_sizes_that_ranges_do_not_settle(tmp_path):
    def function(x, y, table):
        return torch.cat([x, y]) + table.weight[: x.shape[0] + y.shape[0]]

    model = Call(function, table=nn.Embedding(40, 2))
    graph = exported(model, torch.randn(6, 2), torch.randn(5, 2), dims=({0: Dim.AUTO}, {0: Dim.AUTO}))
    kernel = pickle.loads(pickle.dumps(refcomp.build(graph, "cpu")))
    cases = [(torch.randn(a, 2), torch.randn(b, 2)) for a, b in ((2, 30), (30, 3), (1, 1))]
    for x in cases:
        assert_agrees(kernel, model, *x)
    kernel.save(tmp_path / "model.refcomp")
    assert_agrees(refcomp.load_compiled(tmp_path / "model.refcomp"), model, *cases[1])
    assert graph.model and refcomp.tuner.tasks(graph, sizes={"x_0_0": 30, "x_1_0": 4})
    assert refcomp.export(graph, tmp_path, "cortex-m4", sizes={"x_0_0": 30, "x_1_0": 4}).ram


def test_an_int_that_changes_can_be_a_size():
    def function(x, n):
        return F.pad(x, (0, n)).triu(n - 2).roll(n, 0) + n

    fast = torch.compile(function, backend="refcomp", options={"fallback": False, "target": "interp"}, dynamic=True)
    for n in (3, 0, 7):
        torch.testing.assert_close(fast(x := torch.randn(4, 5), n), function(x, n))
    with pytest.raises(Exception, match="constant_pad_nd"):
        fast(x, -1)


def test_one_saved_kernel_covers_bounded_sizes(tmp_path):
    def function(x):
        return x.reshape(x.shape[0], -1).roll(1, 0)

    graph = exported(Call(function), torch.ones(4, 2, 3), dims=({0: Dim("batch", max=200)},))
    refcomp.build(graph, "cpu").save(tmp_path / "model.refcomp")
    for batch in (1, 150):
        assert_agrees(refcomp.load_compiled(tmp_path / "model.refcomp"), function, torch.randn(batch, 2, 3))


def test_control_flow_becomes_regions():
    def function(x, layer):
        y = torch.cond(x.sum() > 0, lambda x: layer(x), lambda x: x.cos(), [x])
        count, y = torch.while_loop(lambda n, y: y.abs().sum() < 50, lambda n, y: (n + 1, y * 2), [0, y])
        return y * count, torch._higher_order_ops.scan(lambda a, row: (a + row, a * row), x[0].clone(), x)

    model = Call(function, layer=nn.Linear(3, 3))
    graph = exported(model, torch.ones(4, 3), dims=({0: Dim("n", max=9)},))
    assert [node.callee for node in graph.nodes if node.regions] == ["branch", "loop", "loop"]
    kernel = refcomp.build(graph, "cpu")
    for x in (torch.rand(5, 3), -torch.rand(2, 3)):
        y = model.parts.layer(x) if x.sum() > 0 else x.cos()
        count = math.ceil(math.log2(50 / y.abs().sum()))
        sums = x[0] + x.cumsum(0)
        assert_agrees(kernel, lambda x, want=(y * 2**count * count, sums[-1], (sums - x) * x): want, x, tolerance=1e-4)


def test_map_is_a_loop():
    def function(x, y, layer):
        return torch._higher_order_ops.map(lambda row, y: (layer(row) + y, row.sum()), x, y)

    model, x, y = Call(function, layer=nn.Linear(3, 2)), torch.randn(6, 3), torch.randn(2)
    kernel = refcomp.build(exported(model, torch.ones(4, 3), y, dims=({0: Dim("n", max=9)}, None)), "cpu")
    assert_agrees(kernel, lambda x, y: (model.parts.layer(x) + y, x.sum(1)), x, y)


def test_sizes_from_the_data():
    def function(x, n):
        count = n.item()
        torch._check(count >= 0)
        torch._check(count <= 4)
        y = x.clone()
        y[x > 1] = x[x > 1] * 2
        kept = x > 0
        return (
            x[kept].exp() + y[kept],
            x[:, kept[0]],
            x.nonzero(),
            y,
            *x.round().unique(return_counts=True),
            x[:, :count] * x.max().item(),
        )

    model = Call(function)
    kernel = refcomp.build(exported(model, torch.randn(3, 4), torch.tensor(2), dims=({0: Dim("n")}, None)), "interp")
    for x, n in ((torch.randn(5, 4) * 2, 3), (-torch.rand(40, 4), 0)):
        assert_agrees(kernel, model, x, torch.tensor(n))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_is_not_unrolled(kind):
    model = Call(lambda x, layer: layer(x), layer=kind(3, 4, 2, batch_first=True, bidirectional=True))
    graph = exported(model, x := torch.randn(2, 6, 3))
    assert [node.callee for node in graph.nodes].count("recurrent") == 4
    assert_agrees(refcomp.build(graph, "interp"), model, x)


def test_resizing():
    def function(x):
        plain = [F.interpolate(x, scale_factor=s, mode=m) for m in ("nearest", "nearest-exact") for s in (2, 0.6, 1.7)]
        forms = [(m, corners, smooth) for m in ("bilinear", "bicubic") for corners in (0, 1) for smooth in (0, 1)]
        sized = [F.interpolate(x, (4, 13), None, m, bool(corners), None, bool(smooth)) for m, corners, smooth in forms]
        return *plain, *sized, F.interpolate(x, None, 1.7, "bilinear"), F.adaptive_avg_pool2d(x, (3, 4))

    assert_agrees(refcomp.build(exported(Call(function), x := torch.randn(1, 2, 9, 7)), "interp"), function, x)


def test_a_network_lowers_verifies_tunes_and_exports(tmp_path):
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    model, x = nn.Sequential(*layers).eval(), torch.randn(1, 2, 6, 6)
    graph = exported(model, x)
    assert refcomp.verify(graph, refcomp.lower(graph, "cortex-m7")).status in ("proved", "tested")
    refcomp.tune(graph, "cortex-m7", trials=2, work_dir=tmp_path)
    assert_agrees(refcomp.build(graph, "cortex-m7", work_dir=tmp_path), model, x)
    assert sum(refcomp.export(graph, tmp_path, "cortex-m7", "net").flash.values()) > 4 * (72 + 48)
    assert "int net_run(" in (tmp_path / "net.h").read_text()

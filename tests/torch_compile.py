"""`torch.compile(backend="refcomp")` against eager torch, on the CPU and on a GPU if there is one."""

import copy
import gc
import inspect
import os
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F

import refcomp
from refcomp.compat.torch import regions
from refcomp.compat.torch.options import Options
from tests import blocks

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    """No test sees another's traces or warnings, and one that leaves an operator to torch must expect that."""
    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("error", "refcomp leaves")
        yield


@pytest.fixture
def builds(monkeypatch):
    """Every variant that is built."""
    made, compile_graph = [], regions.compile_graph
    monkeypatch.setattr(regions, "compile_graph", lambda *args: made.append(compile_graph(*args)) or made[-1])
    return made


def compiled(function, dynamic=None, **options):
    return torch.compile(
        function, backend="refcomp", options={"fallback": False} | options, fullgraph=True, dynamic=dynamic
    )


def same(got, want, tolerance=1e-4):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


def refusal(call):
    with pytest.raises(Exception) as caught:
        call()
    error = getattr(caught.value, "inner_exception", caught.value)
    assert isinstance(error, refcomp.Error), repr(error)
    return str(error)


def mlp(device="cpu"):
    return nn.Sequential(nn.Linear(24, 32), nn.ReLU(), nn.Linear(32, 8)).to(device).eval()


@torch.library.custom_op("tests::unwrap", mutates_args=())
def unwrap(x: torch.Tensor) -> torch.Tensor:
    """Its result's strides are not those that it declares."""
    return torch.from_numpy(np.asfortranarray(np.unwrap(x.cpu().numpy()), "f4")).to(x.device)


unwrap.register_fake(lambda x: x.new_empty(x.shape))


def test_torch_finds_the_back_end_by_its_name():
    script = "import torch; print(torch.compile(lambda x: x * 2 + 1, backend='refcomp')(torch.ones(2)).tolist())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[3.0, 3.0]\n"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("freeze", [False, True])
def test_halves_are_as_good_as_eagers(device, dtype, freeze):
    model = nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 64), nn.GELU()).to(device, dtype)
    x = (torch.randn(8, 512, device=device) + 3).to(dtype)
    got, exact = compiled(model, freeze=freeze)(x), copy.deepcopy(model).double()(x.double())
    assert got.dtype is dtype and (got - exact).norm() <= 2 * (model(x) - exact).norm()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_autotune": True}, "no option 'max_autotune'; its options are fallback, freeze, target"),
        ({"freeze": "no"}, "freeze must be True or False"),
        ({"threads": 0}, "threads must be a whole number"),
        ({"target": "tpu"}, "unknown target 'tpu'"),
        ({"strict": True, "fast_math": True}, "choose one"),
    ],
)
def test_a_bad_option_is_named(options, words):
    assert words in refusal(lambda: compiled(lambda x: x + 1, **options)(torch.ones(2)))


def test_the_options_include_all_of_builds_keywords():
    assert set(list(inspect.signature(refcomp.build).parameters)[1:]) < set(vars(Options()))


def test_strict_gives_the_bits_of_the_interpreter(device):
    model, x = mlp(device), torch.randn(3, 24, device=device)
    got = compiled(model, strict=True)(x)
    assert torch.equal(got, compiled(model, target="interp")(x))
    same(got, model(x))


def test_check_notices_a_wrong_kernel(device, builds):
    function, x = compiled(lambda x: x * 2, check=True), torch.ones(5, device=device)
    same(function(x), x * 2)
    executable = type(builds[0].whole)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(refcomp.CompilerBug):
        patch.setattr(executable, "__call__", lambda self, arrays, sizes: arrays[-1].fill(7))
        function(x)


def test_strides_are_read_in_place_and_given_back(device, monkeypatch):
    model = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.ReLU()).to(device)
    function, x = compiled(model, dynamic=False), torch.randn(2, 4, 6, 13, device=device)
    dense = x[..., :6].contiguous()
    same(function(x[..., 1::2]), model(x[..., 1::2]))
    monkeypatch.setattr("refcomp.compat.torch.calls._row_major", None)
    shifted = x.flatten()[1:289].view(2, 4, 6, 6)
    expanded = x[:1, :, :1, :6].contiguous().expand(2, 4, 6, 6)
    for x in (dense, shifted, dense.transpose(2, 3), dense.to(memory_format=torch.channels_last), expanded):
        torch.testing.assert_close(function(x), model(x), rtol=1e-4, atol=1e-4, check_stride=True)


def test_a_negative_view_keeps_its_sign():
    x = torch.randn(4, dtype=torch.complex64).conj().imag
    same(compiled(lambda x: x + 1)(x), x + 1)


def test_outputs_alias_as_in_eager(device):
    def split(x):
        y = x * 2
        return x[1], y, y.t(), y[1:, :2].expand(2, 2, 2), x.clone(), x * 2

    def use(function):
        x = torch.arange(12.0, device=device).reshape(3, 4)
        results = function(x)
        for at in (0, 2, 4, 5):
            results[at].add_(100 * at + 1)
        results[5].resize_(40)[12:] = 0
        function(torch.ones(3, 4, device=device))
        return x, *results

    same(use(compiled(split)), use(split))


def test_inputs_are_updated_in_place(device, builds):
    def step(total, table, strided, x):
        total.add_(x.sum(0))
        table[1:3] = x[:2].relu()
        strided.mul_(2)
        return table @ total, total

    def arguments():
        return torch.ones(8, device=device), torch.ones(8, 5, device=device).t(), torch.ones(9, device=device)[::2]

    function, ours, eager = compiled(step), arguments(), arguments()
    for _ in range(2):
        x, version = torch.randn(4, 8, device=device), ours[0]._version
        same(got := function(*ours, x), step(*eager, x))
        same(ours, eager)
        assert got[1] is ours[0] and ours[0]._version > version
    assert len(builds[0].program.aliases) == 2


def test_an_update_reads_the_old_values_through_a_view_of_torchs(device):
    def step(x):
        x[1:].add_(x.as_strided((99,), (1,), 0) * 1)
        x[5] = 0
        return x.as_strided((3,), (1,), 4) + 1

    def shift(x):
        old = x.as_strided((100,), (0,), 1)
        x.copy_(old + x)

    for function in (step, shift):
        ours, eager = (torch.arange(100.0, device=device) for _ in range(2))
        same((compiled(function)(ours), ours), (function(eager), eager))


def test_two_inputs_swap(device):
    def swap(a, b):
        kept = a.clone()
        a.copy_(b)
        b.copy_(kept)

    a, b = torch.zeros(5, device=device), torch.ones(5, device=device)
    compiled(swap)(a, b)
    assert a.tolist() == [1] * 5 and b.tolist() == [0] * 5


@pytest.mark.parametrize("order", ["apart overlapping same", "overlapping apart shifted", "interleaved apart"])
def test_a_written_input_may_share_memory_with_another(device, order):
    def step(a, b):
        a.add_(1)
        return a * b

    def use(function, kind):
        x, y = torch.arange(12.0, device=device), torch.ones(12, device=device)
        pairs = {"apart": (x[:4], y[:4]), "overlapping": (x[:4], x[2:6]), "shifted": (x[1:5], x[2:6])}
        pairs |= {"same": (x[:4], x[:4]), "interleaved": (x[::2], x[1::2])}
        return function(*pairs[kind]), x

    function = compiled(step, fallback=True)
    with warnings.catch_warnings(action="ignore"):
        for kind in order.split():
            same(use(function, kind), use(step, kind))


def test_a_written_input_may_share_memory_with_a_weight(device):
    def step(x, weight):
        return x.add_(1) * weight

    function, weight = compiled(step, fallback=True), nn.Parameter(torch.arange(4.0, device=device))
    assert function(torch.ones(4, device=device), weight).tolist() == [0, 2, 4, 6]
    with pytest.warns(UserWarning, match="share memory"):
        assert function(weight.data, weight).tolist() == [1, 4, 9, 16]


def test_lengths_share_a_few_builds(device, builds):
    project = nn.Linear(16, 48).to(device)

    def block(x, offset):
        q, k, v = project(x).view(x.shape[0], 3, 2, 8).permute(1, 2, 0, 3)
        y = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)
        return y[0].transpose(0, 1) + torch.arange(offset, offset + len(x), device=device)[:, None, None], len(x) * 2

    function = compiled(block, dynamic=True)
    for length in range(3, 128, 7):
        x = torch.randn(length, 16, device=device)
        same(function(x, length + 5), block(x, length + 5))
    assert len(builds) <= 4


def test_inputs_of_one_shape_share_a_size_until_they_differ(builds):
    function = compiled(lambda a, b: (a.exp(), b.exp()))
    for n, m in [(3, 4), (5, 6), (40, 40), (50, 50), (50, 60)]:
        a, b = torch.randn(n, 2), torch.randn(m, 2)
        same(function(a, b), (a.exp(), b.exp()))
    assert [len(variant.program.sizes) for variant in builds] == [0, 2, 1, 2]


def test_numbers_that_change(device):
    function, x = compiled(lambda x, scale, shift: x * scale + shift), torch.randn(6, device=device)
    for scale, shift in [(0.5, 2), (1.5, 7), (-2.25, -3), (4.0, 11)]:
        same(function(x, scale, shift), x * scale + shift)


def test_an_int_that_is_both_a_size_and_a_value(device):
    def tail(x, n):
        return x[n:], x.new_full((n,), n / 3)

    function, x = compiled(tail, dynamic=True), torch.randn(7, device=device)
    for n in (3, 9, 1, 0):
        same(function(x, n), tail(x, n))


def test_sizes_from_the_data(device):
    def positive(x):
        places = (x > 0).nonzero()
        return places, x[x > 0] * 2, places.t().reshape(-1) + 1

    function = compiled(positive)
    for x in (torch.randn(4, 5, device=device), torch.zeros(4, 5, device=device), torch.ones(4, 5, device=device)):
        same(function(x), positive(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mask_of_what_a_mask_chose(device, dynamic):
    def suppress(boxes, scores):
        kept = boxes[scores > 0]
        close = (kept[:, None] - kept).abs().sum(2) < 1
        return kept[~close.triu(1).any(0)], close.nonzero()

    function = compiled(suppress, dynamic)
    for shift in (0, 9, -9):
        args = torch.randn(12, 2, device=device), torch.randn(12, device=device) + shift
        same(function(*args), suppress(*args))


def test_empty_tensors(device):
    model, x = mlp(device), torch.ones(0, 24, device=device)
    same(compiled(model)(x), model(x))


def test_an_index_out_of_range_traps(device):
    table = nn.Embedding(5, 4).to(device)
    function = compiled(table)
    with pytest.raises(refcomp.Trap, match="out of bounds"):
        assert function(torch.tensor([1, 5], device=device)).isnan().all()  # a GPU tells at the next call
        function(torch.tensor([1, 2], device=device))
    same(function(torch.tensor([1, 2], device=device)), table.weight[1:3])


def test_no_write_to_a_weight_is_missed(device, builds):
    model, x = mlp(device), torch.randn(4, 24, device=device)
    function, weight = compiled(model), model[0].weight
    changes = [
        lambda: weight.mul_(2),
        lambda: weight.data[3, 5:6].add_(9),
        lambda: setattr(weight, "data", torch.randn_like(weight)),
        lambda: model.load_state_dict(mlp(device).state_dict(), assign=True),
        lambda: model[2].bias.cpu().numpy().fill(3),
    ]
    for change in [lambda: None, *changes]:
        change()
        same(function(x), model(x))
    assert len(builds) == 1


def test_a_weight_may_change_its_type_and_layout(device):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3)).to(device), torch.randn(1, 3, 5, 5, device=device)
    function = compiled(lambda x: model(x.to(model[0].weight.dtype)))
    for change in ({}, {}, {"memory_format": torch.channels_last}, {"dtype": torch.float64}):
        model.to(**change)
        same(function(x), model(x.to(change.get("dtype"))))


def test_frozen_weights_are_each_models_own(device, builds):
    """A model that is made after another is deleted often gets the same addresses."""
    first, x = mlp(device), torch.randn(4, 24, device=device)
    for _ in range(3):
        for model in (first, mlp(device)):
            same(compiled(model, freeze=True)(x), model(x))
        del model
        gc.collect()
    assert len(builds) == 4 and all(len(variant.program.inputs) == 1 for variant in builds)
    first.load_state_dict(mlp(device).state_dict())
    same(compiled(first, freeze=True)(x), first(x))


def test_freeze_leaves_state_alone(device):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(3))

        def forward(self, x, cache):
            return x + self.calls.add_(1) + cache

    with torch.inference_mode():
        function, cache = compiled(Counter().to(device), freeze=True), torch.zeros(3, device=device)
        torch._dynamo.mark_static_address(cache)
        for count in (1, 2, 3):
            assert function(torch.zeros(3, device=device), cache.add_(10)).tolist() == [11 * count] * 3


@pytest.mark.parametrize("change", ["written", "replaced"])
def test_a_frozen_weight_that_keeps_changing_becomes_an_input(device, builds, change):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device).eval()
    function, x, norm = compiled(model, freeze=True), torch.randn(3, 4, device=device), model[1]
    for step in range(6):
        if change == "written":
            norm.running_mean.add_(1)
        else:
            norm.running_mean = None  # so that the next may get its address
            norm.running_mean = torch.full((4,), float(step), device=device)
        same(function(x), model(x))
    assert [len(variant.program.inputs) for variant in builds] == [1, 1, 2]


def test_a_deleted_model_frees_its_weights_and_its_builds(device, builds):
    for freeze in (False, True):
        model = mlp(device)
        compiled(model, freeze=freeze)(torch.ones(4, 24, device=device))
        weight, build = weakref.ref(model[0].weight.untyped_storage()), weakref.ref(builds.pop())
        del model
        gc.collect()
        assert weight() is None and (build() is None) == freeze


def test_what_refcomp_lacks_is_left_to_torch_with_one_warning(device):
    def phase(x, w):
        return unwrap(unwrap(x @ w).tanh() * 9) + x

    function, w = compiled(phase, fallback=True), torch.randn(16, 16, device=device)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for x in (torch.randn(rows, 16, device=device) for rows in (4, 5, 6)):
            same(function(x, w), phase(x, w), 1e-3)
    assert ["tests.unwrap" in str(x.message) for x in caught if "refcomp" in str(x.message)] == [True]
    assert "tests.unwrap" in refusal(lambda: compiled(phase)(x, w))


def test_a_region_that_does_not_build_is_left_to_torch(monkeypatch):
    def refuse(*args):
        raise refcomp.TargetError("no room")

    monkeypatch.setattr(regions, "compile_graph", refuse)
    x = torch.ones(3)
    with pytest.warns(UserWarning, match="no room"):
        assert compiled(lambda x: x.add_(1) * 2, fallback=True)(x).tolist() == [4] * 3 and x.tolist() == [2] * 3
    assert "no room" in refusal(lambda: compiled(lambda x: x * 3)(x))


def test_a_branch_with_an_operator_of_torchs(device):
    def choose(x):
        return torch.cond(x.sum() > 0, lambda x: unwrap(x * 9).contiguous() + 1, lambda x: x.exp(), (x,))

    function = compiled(choose, fallback=True)
    with pytest.warns(UserWarning, match="tests.unwrap"):
        for x in (torch.rand(1, 8, device=device), -torch.rand(1, 8, device=device)):
            same(function(x), unwrap(x * 9) + 1 if x.sum() > 0 else x.exp())


def test_random_numbers_are_torchs(device):
    def noisy(x):
        return F.dropout(x + torch.randn_like(x), 0.25) * 2 + torch.rand(8, device=device)

    function, x = compiled(noisy, fallback=True), torch.ones(50, 8, device=device)
    with pytest.warns(UserWarning, match="aten.rand"):
        torch.manual_seed(1)
        got = [function(x), function(x)]
    torch.manual_seed(1)
    same(got, [noisy(x), noisy(x)])


@pytest.mark.parametrize("freeze", [False, True])
def test_training_follows_eager(device, freeze):
    layers = nn.Linear(6, 16), nn.BatchNorm1d(16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 3)
    ours = nn.Sequential(*layers).to(device)
    eager, x = copy.deepcopy(ours), torch.randn(10, 6, device=device)
    for model, forward in ((ours, compiled(ours, freeze=freeze)), (eager, eager)):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            with torch.enable_grad():
                optimizer.zero_grad()
                forward(x).add_(1).square().mean().backward()
            optimizer.step()
    same(ours.state_dict(), eager.state_dict())


def test_an_optimisers_step(device):
    ours = nn.Linear(3, 2).to(device)
    eager = copy.deepcopy(ours)
    for model in (ours, eager):
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, foreach=False)
        step = torch.compile(optimizer.step, backend="refcomp") if model is ours else optimizer.step
        for gradient in (-0.5, 0.25, 2):
            for x in model.parameters():
                x.grad = torch.full_like(x, gradient)
            step()
    same(ours.state_dict(), eager.state_dict())


def test_forward_mode_gradients_are_not_lost(device):
    def double(x):
        return x.sin() * 2

    function, x = compiled(double, fallback=True), torch.randn(3, device=device)
    function(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        with pytest.warns(UserWarning, match="forward-mode"):
            same(forward_ad.unpack_dual(function(dual)).tangent, x.cos() * 2)
        assert "forward-mode" in refusal(lambda: compiled(double)(dual))


def test_gradients_that_torch_must_compute(device):
    model, x = nn.Conv2d(2, 3, 3).to(device), torch.randn(1, 2, 5, 5, device=device)
    with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        got, want = (torch.autograd.grad(f(x).sum(), model.weight) for f in (compiled(model, fallback=True), model))
    same(got, want)
    with torch.enable_grad():
        assert "gradients" in refusal(lambda: compiled(model)(x).sum().backward())


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_operators_of_torchs_transformer(device, norm_first):
    activation, x = "gelu" if norm_first else "relu", torch.randn(2, 5, 16, device=device)
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0, activation, batch_first=True, norm_first=norm_first)
    attention, padding = layer.to(device).eval().self_attn, torch.arange(10, device=device).view(2, 5) > 7
    causal = torch.ones(5, 5, dtype=torch.bool, device=device).triu(1) if norm_first else None
    attention.in_proj_bias.normal_()

    def both(x):
        weights = attention.in_proj_weight, attention.in_proj_bias, *attention.out_proj.parameters()
        fused = torch._native_multi_head_attention(x, x, x, 16, 2, *weights, None, True, norm_first)
        return layer(x, causal, padding), attention(x, x, x, need_weights=False)[0], fused

    same(compiled(both)(x), both(x), 1e-3)


def test_autocast(device):
    model, x = mlp(device), torch.randn(4, 24, device=device)
    function = compiled(model)
    with torch.autocast(device, torch.bfloat16):
        same(function(x), model(x), 2e-2)
    same(function(x), model(x))


@pytest.mark.parametrize("freeze", [False, True])
def test_inference_mode(device, freeze):
    with torch.inference_mode():
        model, x = mlp(device), torch.randn(4, 24, device=device)
        same(got := compiled(model, freeze=freeze)(x), model(x))
    assert got.is_inference()


def test_the_threads_are_torchs(builds):
    function, x, before = compiled(lambda x: (x @ x).relu()), torch.randn(128, 128), torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            torch.ones(1 << 20).exp()  # which starts its team
            threads = set(os.listdir("/proc/self/task"))
            same(function(x), (x @ x).relu())
            assert builds[-1].whole.threads == count
            assert count == 1 or set(os.listdir("/proc/self/task")) <= threads
    finally:
        torch.set_num_threads(before)


def test_several_threads_call_at_once(device):
    model, inputs = mlp(device).requires_grad_(False), torch.randn(40, 4, 24, device=device)
    with torch.enable_grad():  # as in a new thread
        (function := compiled(model))(inputs[0])
    with ThreadPoolExecutor(4) as callers:
        same(torch.stack(list(callers.map(function, inputs))), model(inputs))


@needs_gpu
def test_tensors_on_both_devices():
    def mixed(x, y, scale):
        return (x * scale + (y + 1).cuda()).cpu() * 2, scale + 1

    args = torch.randn(5).cuda(), torch.randn(5), torch.tensor(3.0)
    same(compiled(mixed)(*args), mixed(*args))


@needs_gpu
def test_a_call_follows_the_stream_and_can_be_captured():
    model, x, graph = mlp("cuda"), torch.randn(4, 24).cuda(), torch.cuda.CUDAGraph()
    function, stream = compiled(model), torch.cuda.Stream()
    function(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**7)
        same(function(x.add_(1)), model(x))
    with torch.cuda.graph(graph):
        y = function(x)
    x.normal_()
    graph.replay()
    same(y, model(x))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_eagers_tokens(device, builds, cache):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, initializer_range=0.3, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).to(device).eval(), torch.randint(3, 99, (1, 7), device=device)
    settings = {"do_sample": False, "max_new_tokens": 40, "min_new_tokens": 40, "cache_implementation": cache}
    want = model.generate(prompt, disable_compile=True, **settings)
    model.forward = compiled(model.forward)
    assert model.generate(prompt, disable_compile=True, **settings).tolist() == want.tolist()
    assert len(set(want[0].tolist())) > 10 and len(builds) <= 5


def test_an_exported_program_is_a_graph():
    model, x = mlp(), torch.randn(4, 24)
    graph = refcomp.torch.from_exported_program(torch.export.export(model, (x,)))
    same(torch.from_numpy(refcomp.build(graph)(x.numpy())), model(x))


def test_the_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks.run(Path(__file__).parents[1] / "docs/guides/torch.md", ["tests/torch_compile.py"])

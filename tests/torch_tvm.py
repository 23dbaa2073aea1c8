"""What TVM's tutorials do with a torch model: import it, compile it, export it and load it."""

import numpy as np
import pytest
import torch
from refcomp.tvm.relax.frontend import nn
from refcomp.tvm.relax.frontend.torch import from_exported_program

from refcomp import tvm
from refcomp.tvm import relax


def classifier():
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 4, 3, padding=1), torch.nn.BatchNorm2d(4), torch.nn.ReLU(), torch.nn.Flatten()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(4 * 6 * 6, 5)).eval()


def check(got, model, x):
    np.testing.assert_allclose(got.numpy(), model(x).detach().numpy(), rtol=1e-4, atol=1e-5)


def test_a_model_with_its_weights_as_inputs_is_exported_and_loaded(tmp_path):
    model, x = classifier(), torch.randn(2, 3, 6, 6)
    mod = from_exported_program(torch.export.export(model, (x,)), keep_params_as_input=True)
    mod, params = relax.frontend.detach_params(mod)
    assert [p.shape for p in params["main"]] == [tuple(p.shape) for p in model.parameters()]
    tvm.compile(relax.get_pipeline()(mod), target="llvm").export_library(str(tmp_path / "model.so"))
    vm = relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "model.so")), tvm.cpu())
    (got,) = vm["main"](tvm.runtime.tensor(x.numpy()), *params["main"])
    check(got, model, x)
    model[0].weight.data *= 2
    check(vm["main"](x.numpy(), *(p.detach().numpy() for p in model.parameters()))[0], model, x)


class Halves(torch.nn.Module):
    """No one graph covers every batch, as it must be even."""

    def forward(self, x):
        return x.reshape(2, -1, 3, 6, 6).softmax(1).amax(0)


@pytest.mark.parametrize("make", [classifier, Halves])
def test_a_dynamic_batch_serves_every_size_once_loaded(make, tmp_path):
    model = make()
    program = torch.export.export(model, (torch.randn(8, 3, 6, 6),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    tvm.compile(from_exported_program(program, unwrap_unit_return_tuple=True), "llvm").export_library(tmp_path / "m.so")
    check(tvm.runtime.load_module(tmp_path / "m.so")["main"]((x := torch.randn(40, 3, 6, 6)).numpy()), model, x)


def test_an_nn_module_is_called_with_torchs_tensors():
    ours, theirs, x = nn.Conv2D(3, 4, 3, stride=2), torch.nn.Conv2d(3, 4, 3, stride=2), torch.randn(1, 3, 6, 6)
    ours.weight.data, ours.bias.data = theirs.weight.detach(), theirs.bias.detach()
    check(ours.jit({"forward": {"x": nn.spec.Tensor((1, 3, 6, 6), "float32")}})["forward"](x), theirs, x)

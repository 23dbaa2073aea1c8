"""`relax.frontend.nn`'s modules: layers with named parameters, and the export of their methods as Relax functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

from refcomp.compat.tvm import arrays, expressions
from refcomp.compat.tvm.building import Target, build
from refcomp.compat.tvm.functional import BUILDER, NN, OP, Ints, Parameter, Tensor, unwrapped
from refcomp.compat.tvm.graphs import BlockBuilder
from refcomp.compat.tvm.modules import IRModule
from refcomp.compat.tvm.names import SEE_GUIDE, accept_only, export, export_all
from refcomp.spec.graph import mapped
from refcomp.spec.scalar import Dim
from refcomp.support.errors import Error

Spec = Mapping[str, Mapping[str, object]]
"""For each method, the type of each argument. The key "$" holds options."""
Named = list[tuple[str, Parameter]]


@export(f"{NN}.spec.Tensor")
@dataclass(frozen=True)
class TensorSpec:
    shape: Sequence[int | str]
    dtype: str


@export(f"{NN}.spec.Int")
class IntSpec:
    """An argument that is a size."""


def _argument(name: str, spec: object) -> object:
    if isinstance(spec, TensorSpec):
        return Tensor.placeholder(spec.shape, spec.dtype, name)
    if spec in (int, "int", IntSpec) or isinstance(spec, IntSpec):
        return expressions.var(name, "int64")
    if isinstance(spec, tuple | list):
        return type(spec)(_argument(f"{name}_{at}", part) for at, part in enumerate(spec))
    raise Error(f"the spec of {name} must be nn.spec.Tensor, int, or a tuple of those, not {spec!r:.60}; {SEE_GUIDE}")


@export(f"{NN}.Module {NN}.core.Module")
class Module:
    """A layer. Its parameters are those among its attributes, and those of the modules there, in order."""

    def _children(self) -> Iterable[tuple[object, object]]:
        return vars(self).items()

    def named_parameters(self, prefix: str = "") -> Iterator[tuple[str, Parameter]]:
        for name, child in self._children():
            if isinstance(child, Parameter):
                yield f"{prefix}{name}", child
            elif isinstance(child, Module):
                yield from child.named_parameters(f"{prefix}{name}.")

    def parameters(self) -> Iterator[Parameter]:
        return (param for _, param in self.named_parameters())

    def state_dict(self, *, prefix: str = "") -> dict[str, Parameter]:
        return dict(self.named_parameters(prefix))

    def load_state_dict(self, state_dict: Mapping[str, Parameter], strict: bool = True) -> tuple[list[str], list[str]]:
        """Take the data of other parameters. It returns the names that were missing, and those that were not known."""
        own = self.state_dict()
        missing, unexpected = (
            [key for key in own if key not in state_dict],
            [key for key in state_dict if key not in own],
        )
        if strict and (missing or unexpected):
            raise KeyError(f"missing keys: {missing}, unexpected keys: {unexpected}")
        for key in own.keys() & state_dict.keys():
            if state_dict[key].data is None:
                raise ValueError(f"the parameter {key} has no data")
            own[key].data = state_dict[key].data
        return missing, unexpected

    def __call__(self, *args: object, **named: object) -> object:
        return self.forward(*args, **named)  # type: ignore[attr-defined]

    def to(self, dtype: str | None = None) -> None:
        for _, child in self._children():
            if isinstance(child, Module | Parameter):
                child.to(dtype=dtype)
        if dtype is not None and isinstance(getattr(self, "dtype", None), str):
            self.dtype = dtype

    def export_tvm(self, spec: Spec, debug: bool = False, allow_extern: bool = False) -> tuple[object, ...]:
        """A module with a function for each method, which takes its arguments and then the parameters; and those."""
        accept_only(["debug"] if debug else [], "")
        return (*self._exported(spec), *[[]] * allow_extern)

    def _exported(self, spec: Spec) -> tuple[IRModule, Named]:
        builder, named = BlockBuilder(), list(self.named_parameters())
        token = BUILDER.set(builder)
        try:
            for name, types in spec.items():
                _export_method(builder, name, getattr(self, name), types, named)
        finally:
            BUILDER.reset(token)
        return builder.get(), named

    def jit(
        self,
        spec: Spec,
        device: str = "cpu",
        pipeline: str = "default_build",
        out_format: str = "torch",
        debug: bool = False,
    ) -> dict[str, Callable[..., object]]:
        """The compiled methods, which take and give torch's tensors, and use each parameter's `data`."""
        import torch

        accept_only([out_format, *["debug"] * debug], "torch")
        (mod, named), place = self._exported(spec), arrays.device(getattr(device, "type", device))
        if missing := [name for name, param in named if param.data is None]:
            raise ValueError(f"these parameters have no data: {', '.join(missing)}")
        library = build(mod, Target.from_device(place), relax_pipeline=pipeline)
        weights = [arrays.array(param.data, place) for _, param in named if param.data]

        def call(name: str, *args: object) -> object:
            given = mapped(args, torch.Tensor, lambda x: arrays.from_dlpack(x.detach().contiguous()))
            own = weights * (_mode(spec[name]) != "none")
            return mapped(library[name](*given, *own), arrays.NDArray, lambda y: torch.from_dlpack(y.array))

        return {name: partial(call, name) for name in spec}


def _mode(types: Mapping[str, object]) -> object:
    options = types.get("$", {})
    mode = options.get("param_mode", "plain") if isinstance(options, Mapping) else None
    if mode not in ("plain", "packed", "none"):
        raise Error(f"param_mode is plain, packed or none, not {mode!r}")
    return mode


def _export_method(
    builder: BlockBuilder, name: str, method: Callable[..., object], types: Mapping[str, object], named: Named
) -> None:
    """A tuple is passed as its items, so packed parameters and plain ones make the same function."""
    order = list(inspect.signature(method).parameters)
    if unknown := types.keys() - {*order, "$"}:
        raise Error(f"{name} has no argument {min(unknown)!r}")
    args, weights = {key: _argument(key, types[key]) for key in order if key in types}, []
    for label, param in named:  # as in TVM, a shared parameter is an input under each name, and the last is used
        param._expr = Tensor.placeholder(param.shape, param.dtype, label)._expr
        weights.append(param._expr)
    with builder.function(name, [*map(unwrapped, args.values()), *weights * (_mode(types) != "none")]):  # type: ignore[list-item]
        builder.emit_func_output(unwrapped(method(**args)))


@export(f"{NN}.ModuleList {NN}.ParameterList")
class ModuleList(Module, list[object]):
    """As a layer, it applies its modules in order."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def _children(self) -> Iterable[tuple[object, object]]:
        return enumerate(self)

    def forward(self, x: object) -> object:
        for module in self:
            x = module(x)  # type: ignore[operator]
        return x


@export(f"{NN}.ModuleDict {NN}.ParameterDict")
class ModuleDict(Module, dict[str, object]):
    def _children(self) -> Iterable[tuple[object, object]]:
        return self.items()

    def __iter__(self) -> Iterator[str]:
        """As in TVM, a dict of modules gives the modules, and one of parameters their names."""
        return iter(x if isinstance(x, Module) else name for name, x in self.items())  # type: ignore[misc]


@export(f"{NN}.Linear")
class Linear(Module):
    def __init__(
        self,
        in_features: Dim | str,
        out_features: Dim | str,
        bias: bool = True,
        dtype: str | None = None,
        out_dtype: str | None = None,
    ) -> None:
        self.in_features, self.out_features, self.out_dtype = in_features, out_features, out_dtype
        self.weight = Parameter((out_features, in_features), dtype)
        self.bias = Parameter((out_features,), out_dtype or dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = OP["matmul"](x, OP["permute_dims"](self.weight), self.out_dtype)
        return y + self.bias if self.bias else y

    def to(self, dtype: str | None = None) -> None:
        self.weight.to(dtype)
        if self.bias and not self.out_dtype:
            self.bias.to(dtype)


@export(f"{NN}.Conv2D")
class Conv2D(Module):
    rank = 2

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Ints, stride: Ints = 1, padding: Ints = 0,
        dilation: Ints = 1, groups: int = 1, bias: bool = True, dtype: str | None = None, data_layout: str = "",
    ) -> None:  # fmt: skip
        self.in_channels, self.out_channels, self.data_layout = in_channels, out_channels, data_layout
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.kernel_size = [kernel_size] * self.rank if isinstance(kernel_size, int) else kernel_size
        self.weight = Parameter((out_channels, in_channels // groups, *self.kernel_size), dtype)
        self.bias = Parameter((out_channels,), dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        window = self.stride, self.padding, self.dilation, self.groups, self.data_layout
        return OP[f"conv{self.rank}d"](x, self.weight, self.bias, *window)


@export(f"{NN}.ConvTranspose1D")
class ConvTranspose1D(Module):
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, padding: int = 0,
        output_padding: int = 0, dilation: int = 1, groups: int = 1, bias: bool = True, dtype: str | None = None,
    ) -> None:  # fmt: skip
        self._window = stride, padding, output_padding, dilation, groups
        self.weight = Parameter((in_channels, out_channels // groups, kernel_size), dtype)
        self.bias = Parameter((out_channels,), dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return OP["conv1d_transpose"](x, self.weight, self.bias, *self._window)


@export(f"{NN}.LayerNorm")
class LayerNorm(Module):
    def __init__(
        self, normalized_shape: int, eps: float = 1e-5, elementwise_affine: bool = True, dtype: str | None = None
    ) -> None:
        self.normalized_shape, self.eps = normalized_shape, eps
        self.weight, self.bias = (
            Parameter((normalized_shape,), dtype) if elementwise_affine else None for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        return OP["layer_norm"](x, self.normalized_shape, self.weight, self.bias, self.eps)


@export(f"{NN}.RMSNorm")
class RMSNorm(Module):
    def __init__(
        self, hidden_size: int, axes: Ints, epsilon: float = 1e-5, bias: bool = True, dtype: str | None = None
    ) -> None:
        self.axes, self.epsilon = axes, epsilon
        self.weight = Parameter((hidden_size,), dtype)
        self.bias = Parameter((hidden_size,), dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = OP["rms_norm"](x, self.weight, self.axes, self.epsilon)
        return y + self.bias if self.bias else y


@export(f"{NN}.GroupNorm")
class GroupNorm(Module):
    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True, dtype: str | None = None
    ) -> None:
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight, self.bias = (Parameter((num_channels,), dtype) if affine else None for _ in range(2))

    def forward(self, x: Tensor, channel_axis: int = 1, axes: Ints | None = None) -> Tensor:
        return OP["group_norm"](x, self.num_groups, self.weight, self.bias, self.eps, channel_axis, axes)


@export(f"{NN}.Embedding")
class Embedding(Module):
    def __init__(self, num: Dim | str, dim: Dim | str, dtype: str | None = None) -> None:
        self.num, self.dim, self.weight = num, dim, Parameter((num, dim), dtype)

    def forward(self, x: Tensor) -> Tensor:
        return OP["take"](self.weight, x, axis=0)


_ACTIVATIONS = {"ReLU": OP["relu"], "SiLU": OP["silu"], "GELU": OP["gelu"], "Identity": lambda x: x}
export_all(NN, **{name: type(name, (Module,), {"forward": staticmethod(f)}) for name, f in _ACTIVATIONS.items()})
export_all(NN, Conv1D=type("Conv1D", (Conv2D,), {"rank": 1}), Conv3D=type("Conv3D", (Conv2D,), {"rank": 3}))
export(f"{NN}.spec.ModuleSpec")(SimpleNamespace(from_raw=lambda spec, module: spec))

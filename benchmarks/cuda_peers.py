"""The sweep's ONNX models as the calls that a user of torch would write. Only the forms that the sweep has are here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial

import onnx
import torch
import torchvision
from onnx import helper, numpy_helper
from torch import Tensor
from torch.nn import functional

Results = Tensor | Sequence[Tensor]
Sizes = Sequence[int]


def reduction(fold: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axes=None: fold(x, axes or list(range(x.ndim)), keepdim=True)


def max_pool(x: Tensor, kernel_shape: Sizes, strides: Sizes = (1, 1), pads: Sizes = (0, 0), **form: int) -> Tensor:
    pool = getattr(functional, f"max_pool{x.ndim - 2}d")
    return pool(x, kernel_shape, strides, pads[: x.ndim - 2], ceil_mode=bool(form.get("ceil_mode")))


def average_pool(x: Tensor, kernel_shape: Sizes, pads: Sizes, strides: Sizes = (1, 1)) -> Tensor:
    return functional.avg_pool2d(x, kernel_shape, strides, pads[:2], count_include_pad=False)


def conv(kind: str, x: Tensor, w: Tensor, strides: Sizes = (1, 1), pads: Sizes = (0, 0), group: int = 1) -> Tensor:
    return getattr(functional, f"{kind}{x.ndim - 2}d")(x, w, None, strides, pads[: x.ndim - 2], groups=group)


def pad(x: Tensor, pads: Sizes, mode: str) -> Tensor:
    widths = [pads[axis + side] for axis in range(x.ndim)[::-1][: x.ndim // 2] for side in (0, x.ndim)]
    return functional.pad(x, widths, {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def resize(x: Tensor, _: None, scales: Sequence[float], mode: str = "nearest", **form: object) -> Tensor:
    nearest = "nearest" if "nearest_mode" in form else "nearest-exact"
    mode = {"nearest": nearest, "linear": "bilinear", "cubic": "bicubic"}[mode]
    return functional.interpolate(x, scale_factor=scales[2:], mode=mode, antialias="antialias" in form)


def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str = "") -> Tensor:
    return (x.scatter_add if reduction else x.scatter)(axis, indices, updates)


def top(x: Tensor, count: Sizes, axis: int = -1, largest: int = 1) -> Results:
    whole = count[0] == x.shape[axis]
    return x.sort(dim=axis, descending=bool(largest), stable=True) if whole else x.topk(count[0], axis, bool(largest))


def suppress(boxes: Tensor, scores: Tensor, most: Sizes, overlap: float, least: float) -> Tensor:
    found = (scores > least).nonzero()
    found = found[torchvision.ops.batched_nms(boxes[0, found[:, 2]], scores[found.unbind(1)], found[:, 1], overlap)]
    classes, order = found[:, 1].sort(stable=True)
    return found[order][torch.arange(len(order), device="cuda") - torch.searchsorted(classes, classes) < most[0]]


def roi_align(x: Tensor, regions: Tensor, images: Tensor, sampling_ratio: int, **sides: int) -> Tensor:
    regions = torch.cat([images[:, None].to(regions), regions], 1)
    return torch.ops.torchvision.roi_align(x, regions, 1, *sides.values(), sampling_ratio, True)


def dft(x: Tensor, onesided: int = 0) -> Tensor:
    signal = torch.view_as_complex(x) if x.shape[-1] == 2 else x[..., 0]
    return torch.view_as_real((torch.fft.rfft if onesided else torch.fft.fft)(signal))


def stft(x: Tensor, step: int, window: Tensor, size: int) -> Tensor:
    return torch.view_as_real(torch.stft(x[..., 0], size, step, window=window, center=False, return_complex=True).mT)


@cache
def recurrent_layer(kind: str, w: Tensor, r: Tensor, bias: Tensor) -> torch.nn.Module:
    """cuDNN's layer with ONNX's weights, whose gates are in another order."""
    order = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}[kind]
    layer = getattr(torch.nn, kind)(w.shape[2], r.shape[2], bidirectional=len(w) == 2).to(w)
    for mine, given in zip(layer.all_weights, zip(w, r, *bias.chunk(2, 1), strict=True), strict=True):
        for weight, value in zip(mine, given, strict=True):
            weight.copy_(value.unflatten(0, (len(order), -1))[order].flatten(0, 1))
    return layer.eval()


def recurrent(kind: str, x: Tensor, *weights: Tensor, hidden_size: int, **_: object) -> Tensor:
    return recurrent_layer(kind, *weights)(x)[0].unflatten(2, (-1, hidden_size)).transpose(1, 2)


@cache
def unpacked(codes: Tensor, scales: Tensor) -> Tensor:
    """torch has no product with such weights, so it gets them as floats."""
    steps = torch.stack([codes & 15, codes >> 4], -1).flatten(2).to(scales.dtype) - 8
    return (steps * scales.reshape(len(codes), -1, 1)).flatten(1)


@cache
def dequantized(codes: Tensor, scales: Tensor, axis: int, block_size: int) -> Tensor:
    return codes * scales.repeat_interleave(block_size, axis)


SAME = "Relu Sigmoid Tanh Erf Exp Sin Round Log Sqrt Add Mul Pow Where Less MatMul Tile"
OPERATORS: dict[str, Callable[..., Results]] = {
    **{name: getattr(torch, name.lower()) for name in SAME.split()},
    **{kind: partial(recurrent, kind) for kind in ("LSTM", "GRU", "RNN")},
    "Gelu": functional.gelu,
    "Softplus": functional.softplus,
    "Cast": lambda x, to: x.long(),
    "Mod": lambda x, y, fmod=0: (torch.fmod if fmod else torch.remainder)(x, y),
    "ReduceSum": reduction(torch.sum),
    "ReduceMean": reduction(torch.mean),
    "ReduceMax": reduction(torch.amax),
    "ReduceL2": lambda x, axes: x.norm(2, axes, True),
    "ReduceProd": lambda x, axes: x.prod(axes[0], True),
    "ReduceLogSumExp": reduction(torch.logsumexp),
    "ArgMax": lambda x, axis: x.argmax(axis, True),
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "LogSoftmax": lambda x: x.log_softmax(-1),
    "LayerNormalization": lambda x, scale, bias: torch.layer_norm(x, scale.shape, scale, bias),
    "InstanceNormalization": lambda x, scale, bias: torch.group_norm(x, len(scale), scale, bias),
    "GroupNormalization": lambda x, scale, bias, num_groups: torch.group_norm(x, num_groups, scale, bias),
    "BatchNormalization": lambda x, scale, bias, *moments: functional.batch_norm(x, *moments, scale, bias),
    "LpNormalization": partial(functional.normalize, dim=-1),
    "LRN": functional.local_response_norm,
    "MaxPool": max_pool,
    "AveragePool": average_pool,
    "LpPool": lambda x, kernel_shape, strides, pads: functional.lp_pool2d(
        functional.pad(x, pads), 2, kernel_shape, strides
    ),
    "GlobalAveragePool": lambda x: x.mean((2, 3), True),
    "GlobalMaxPool": lambda x: x.amax((2, 3), True),
    "Transpose": lambda x, perm: x.permute(perm),
    "Reshape": lambda x, shape: x.reshape([n or x.shape[axis] for axis, n in enumerate(shape)]),
    "Shape": lambda x: [x.shape],
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Split": lambda x, axis, num_outputs: x.chunk(num_outputs, axis),
    "Slice": lambda x, starts, ends, axes, steps: x[..., *map(slice, starts, ends, steps)],
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "DepthToSpace": lambda x, blocksize, mode: functional.pixel_shuffle(x, blocksize),
    "SpaceToDepth": lambda x, blocksize: (
        x.unflatten(3, (-1, blocksize)).unflatten(2, (-1, blocksize)).permute(0, 3, 5, 1, 2, 4).flatten(1, 3)
    ),
    "Trilu": torch.triu,
    "OneHot": lambda x, depth, values: functional.one_hot(x, depth).to(values.dtype),
    "Pad": pad,
    "Gather": lambda x, at, axis=0: x.index_select(axis, at) if axis else functional.embedding(at, x),
    "GatherElements": lambda x, at, axis: x.gather(axis, at),
    "GatherND": lambda x, at: x[at.unbind(-1)],
    "Compress": lambda x, mask, axis: x[mask],
    "NonZero": lambda x: x.nonzero().T,
    "ScatterND": lambda x, at, updates, reduction="": x.index_put(at.unbind(-1), updates, bool(reduction)),
    "ScatterElements": scatter_elements,
    "CumSum": torch.cumsum,
    "TopK": top,
    "Unique": lambda x: x.unique(return_inverse=True, return_counts=True),
    "NonMaxSuppression": suppress,
    "RoiAlign": roi_align,
    "Resize": resize,
    "GridSample": lambda x, grid, align_corners=0: functional.grid_sample(x, grid, align_corners=bool(align_corners)),
    "DFT": dft,
    "STFT": stft,
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "MatMulNBits": lambda x, codes, scales, **_: functional.linear(x, unpacked(codes, scales)),
    "DequantizeLinear": dequantized,
    "Conv": partial(conv, "conv"),
    "ConvTranspose": partial(conv, "conv_transpose"),
}


def as_torch(model: onnx.ModelProto, dtype: torch.dtype) -> Callable[..., list[Tensor]]:
    """A function of the model's inputs, with its weights on the card in `dtype`. Its results are contiguous."""
    graph, known = model.graph, dict[str, object]({"": None})
    scales = {node.input[2] for node in graph.node if node.op_type == "Resize"}
    for constant in graph.initializer:
        array = numpy_helper.to_array(constant)
        value = torch.tensor(array.astype("int8") if constant.data_type == constant.INT4 else array)
        if value.dtype is torch.int64 or not value.ndim or constant.name in scales:
            known[constant.name] = value.tolist()
        else:
            known[constant.name] = value.to("cuda", dtype if value.is_floating_point() else None)
    forms = [
        {x.name: x.s.decode() or helper.get_attribute_value(x) for x in node.attribute} for node in model.graph.node
    ]

    def run(*inputs: Tensor) -> list[Tensor]:
        values = known | {x.name: given for x, given in zip(graph.input, inputs, strict=True)}
        for node, form in zip(graph.node, forms, strict=True):
            results = OPERATORS[node.op_type](*map(values.get, node.input), **form)
            results = [results] if isinstance(results, Tensor) else results
            values.update(zip(node.output, results, strict=False))
        return [y.contiguous() for y in results]

    return run

"""Small Relay functions. With a TVM that has Relay (up to 0.19), running this module records its answers.

A case is its parameters and its body. `<int8 3 4>` in a body is a seeded constant of that dtype and shape.
"""

import base64
import json
import os
import re
import struct
from pathlib import Path

import numpy as np

ANSWERS = Path(__file__).parent / "data" / "relay_answers.npz"


def _conv(data, kernel, groups=1, count=6, quantized=False):
    sizes = {"N": 1, "C": 4, "H": 6, "W": 7, "O": count, "I": 4 // groups}
    if groups == 4 and kernel == "HWOI":
        sizes |= {"O": 4, "I": count // 4}
    weight = " ".join(str((sizes | {"H": 3, "W": 2})[axis]) for axis in kernel)
    attributes = f"strides=[2, 1], padding=[1, 0, 2, 1], groups={groups}, channels={count}, kernel_size=[3, 2]"
    attributes += f', data_layout="{data}", kernel_layout="{kernel}"'
    shape, axis = " ".join(str(sizes[axis]) for axis in data), data.index("C")
    if not quantized:
        return f"float32 {shape}", f"nn.conv2d(%a, <float32 {weight}>, dilation=[1, 2], {attributes})"
    return (
        f"int8 {shape}",
        f"""%0 = qnn.conv2d(%a, <int8 {weight}>, -7, 0, 0.5f, 0.25f, {attributes}, out_dtype="int32");
        %1 = nn.bias_add(%0, <int32 {count}>, axis={axis});
        %2 = qnn.requantize(%1, <scale {count}>, 0, 7.3f, -20, axis={axis}, out_dtype="int8");
        clip(%2, a_min=-20f, a_max=127f)""",
    )


_IMAGE, _BYTES, _PAIR = "float32 2 3 6 4", "int8 1 6 7 5", "int8 9 16, int8 9 16"
_WINDOW = "pool_size=[3, 2], strides=[2, 2], padding=[1, 1, 1, 0]"
_UNARY = "negative exp log sqrt rsqrt erf tanh sigmoid floor ceil round sign abs copy nn.relu nn.batch_flatten"
_BINARY = "add subtract multiply divide maximum minimum power equal not_equal less less_equal greater greater_equal"
_LAYOUTS = [("NHWC", "HWIO"), ("NHWC", "HWOI"), ("NHWC", "OHWI"), ("NCHW", "OIHW"), ("NCHW", "HWIO"), ("HWCN", "HWIO")]
CASES = {
    **{f"conv-{data}-{kernel}": _conv(data, kernel) for data, kernel in _LAYOUTS},
    **{f"qnn.conv-{data}-{kernel}": _conv(data, kernel, quantized=True) for data, kernel in _LAYOUTS[:4:3]},
    "grouped": _conv("NCHW", "OIHW", 2),
    "depthwise": _conv("NCHW", "OIHW", 4, 8),
    "depthwise-HWOI": _conv("NHWC", "HWOI", 4, 8),
    "qnn.depthwise-HWOI": _conv("NHWC", "HWOI", 4, 8, True),
    "depthwise-multiplier-in-I": (
        "float32 1 2 4 4",
        "nn.conv2d(%a, <float32 2 3 2 2>, groups=2, channels=6, kernel_size=[2, 2])",
    ),
    "conv-integers": (_BYTES, 'nn.conv2d(%a, <int8 2 6 3 3>, padding=[1, 2], out_dtype="int32")'),
    "conv1d": ("float32 1 3 9", "nn.conv1d(%a, <float32 2 3 4>, strides=[2], padding=[2, 1])"),
    "conv3d": ("float32 1 2 3 4 3", "nn.conv3d(%a, <float32 2 2 2 2 2>, padding=[1, 0, 0, 0, 1, 0])"),
    "qnn.conv-weights-as-input": (
        "uint8 1 3 5 5, uint8 2 3 3 3",
        'qnn.conv2d(%a, %b, 120, 131, 1f, 1f, padding=[1, 1], channels=2, kernel_size=[3, 3], out_dtype="int32")',
    ),
    "dense": ("float32 3 5", "nn.bias_add(nn.dense(%a, <float32 4 5>, units=4), <float32 4>)"),
    "qnn.dense": ("uint8 3 5", 'qnn.dense(%a, <uint8 4 5>, 3, 100, 1f, 1f, units=4, out_dtype="int32")'),
    **{
        f"qnn.requantize-{rounding}-{scale}": (
            "int32 4 50",
            f'qnn.requantize(%a, {scale}, 3, 1f, 5, axis=0, rounding="{rounding}", out_dtype="{dtype}")',
        )
        for rounding in ("UPWARD", "TONEAREST")
        for scale, dtype in (("0.125f", "int8"), ("0.5f", "int16"), ("2.7f", "int32"), ("<scale 4>", "uint8"))
    },
    "qnn.quantize": ("float32 4 50", 'qnn.quantize(%a, <scale 4>, -3, out_dtype="int8", axis=0)'),
    "qnn.quantize-ties": ("float32 50", 'qnn.quantize(floor(%a), 2f, 1, out_dtype="int8")'),
    "qnn.dequantize": (_BYTES, 'qnn.dequantize(%a, <scale 6>, 9, axis=1, out_dtype="float32")'),
    **{
        f"qnn.{name}": (_PAIR, f"qnn.{name}(%a, %b, 0.1f, 3, 0.07f, -9, 0.2f, 5)")
        for name in ("add", "subtract", "mul")
    },
    "qnn.concatenate": (_PAIR, "qnn.concatenate((%a, %b), (0.1f, 0.3f), (3, -4), 0.3f, -4, axis=1)"),
    "qnn.avg_pool2d": (_BYTES, f'qnn.avg_pool2d(%a, 0.1f, 3, 0.07f, -9, {_WINDOW}, layout="NHWC")'),
    **{f"qnn.{name}": (_BYTES, f"qnn.{name}(%a, 0.04f, 3, 0.009f, -9)") for name in ("sigmoid", "tanh")},
    "fixed_point_multiply": ("int32 99", "fixed_point_multiply(%a, multiplier=1395864320, shift=-2)"),
    "max_pool": (_BYTES, f'nn.max_pool2d(%a, {_WINDOW}, layout="NHWC", ceil_mode=True)'),
    "max_pool1d": ("float32 1 2 9", "nn.max_pool1d(%a, pool_size=[3], strides=[2], dilation=[2])"),
    "avg_pool": (_IMAGE, f"nn.avg_pool2d(%a, {_WINDOW})"),
    "avg_pool-counted": (_IMAGE, f"nn.avg_pool2d(%a, {_WINDOW}, count_include_pad=True, ceil_mode=True)"),
    "avg_pool-integers": ("int32 1 3 6 4", f"nn.avg_pool2d(%a, {_WINDOW})"),
    "global_avg_pool": (_IMAGE, 'nn.global_avg_pool2d(%a, layout="NHWC")'),
    "global_avg_pool-integers": ("int32 2 9 3 2", "nn.global_avg_pool2d(%a)"),
    "global_max_pool": (_IMAGE, "nn.global_max_pool2d(%a)"),
    "adaptive_avg_pool": (_IMAGE, "nn.adaptive_avg_pool2d(%a, output_size=[2, 1])"),
    "batch_norm": (_IMAGE, "%0 = nn.batch_norm(%a, <float32 3>, <float32 3>, <float32 3>, <scale 3>); %0.0"),
    "dropout": (_IMAGE, "%0 = nn.dropout(%a, rate=0.3f); %0.0"),
    "activations": (
        _IMAGE,
        "(nn.leaky_relu(%a, alpha=0.1f), nn.prelu(%a, <float32 3>), clip(%a, a_min=0f, a_max=2.5f))",
    ),
    "softmax": (_IMAGE, "(nn.softmax(%a, axis=1), nn.log_softmax(%a))"),
    "pad": ("int8 3 4", "nn.pad(%a, -5f, pad_width=[[1, 0], [2, 1]])"),
    "pad-reflect": ("int8 3 4", 'nn.pad(%a, 0, pad_width=[[1, 0], [2, 1]], pad_mode="reflect")'),
    "reshape": (_IMAGE, "(reshape(%a, newshape=[0, -3, -4, -1, 2]), reshape(%a, newshape=[-1, 0, -2]))"),
    "axes": ("int8 3 1 4", "(squeeze(%a), squeeze(%a, axis=[1]), expand_dims(%a, axis=-1, num_newaxis=2))"),
    "transpose": (
        "int8 3 2 4",
        "(transpose(%a, axes=None), transpose(transpose(%a, axes=[0, -1, 1]), axes=[1, 0, 2]))",
    ),
    "layout_transform": (_BYTES, 'layout_transform(%a, src_layout="NHWC", dst_layout="NCHW")'),
    "concatenate": (_PAIR, "let %t = (%a, %b); concatenate(%t, axis=-1)"),
    "strided_slice": (_BYTES, "strided_slice(%a, begin=[5, 1], end=[-99, 99], strides=[-2, 3], axes=[1, 2])"),
    "slice-by-size": (
        "int8 5 6",
        'strided_slice(%a, begin=[1, 2], end=[2, -1], strides=[1], slice_mode="size", axes=None)',
    ),
    "reductions": (_IMAGE, "(sum(%a, axis=[1], exclude=True), mean(%a, axis=[1, 2], keepdims=True), max(%a), min(%a))"),
    "mean-integers": ("int32 30 4", "mean(%a, axis=[1])"),
    "argmax": ("int8 4 9", "argmax(%a, axis=[1])"),
    "cast": ("float32 20", 'cast(cast(%a, dtype="int32"), dtype="uint8")'),
    "where": ("float32 9", "where(greater(%a, 1e-01f), %a, -2f)"),
    "bits": (
        "int32 9, int32 9",
        "(left_shift(%a, 2), right_shift(%a, 3), bitwise_and(%a, %b), bitwise_or(%a, %b), bitwise_xor(%a, %b),"
        " bitwise_not(%a), floor_divide(%a, 7), divide(%a, -7))",
    ),
    "unary": ("float32 2 2 5", f"({', '.join(f'{name}(%a)' for name in _UNARY.split())})"),
    "binary": ("float32 2 5, float32 5", f"({', '.join(f'{name}(%a, %b)' for name in _BINARY.split())})"),
}


def metadata(arrays):
    """The section that holds some constants."""

    def encoded(x):
        head = struct.pack(
            "<QQiiiBBH", 0xDD5E40F096B4A13F, 0, 1, 0, x.ndim, "iuf".index(x.dtype.kind), x.itemsize * 8, 1
        )
        return base64.b64encode(head + struct.pack(f"<{x.ndim + 1}q", *x.shape, x.nbytes) + x.tobytes()).decode()

    device = {"device_type_int": "-1", "memory_scope": "4", "target": "0", "virtual_device_id": "-1"}
    others = {"_checked_type_": "0", "span": "0", "virtual_device_": "3"}
    nodes = [
        {"type_key": ""},
        {"type_key": "Map", "keys": ["relay.Constant"], "data": [2]},
        {"type_key": "Array", "data": list(range(5, 5 + len(arrays)))},
        {"type_key": "VirtualDevice", "attrs": device},
        {"type_key": "runtime.String"},
        *({"type_key": "relay.Constant", "attrs": {"data": str(at), **others}} for at in range(len(arrays))),
    ]
    table = {"root": 1, "nodes": nodes, "b64ndarrays": list(map(encoded, arrays)), "attrs": {"tvm_version": "0.19.0"}}
    return f"#[metadata]\n{json.dumps(table, indent=1)}\n"


def function(params, body, seed=0):
    """The text of a function, and inputs for it."""
    numbers, arrays = np.random.RandomState(seed), []

    def draw(words):
        dtype, *shape = words.split()
        ranges = {"int8": (-128, 128), "uint8": (0, 256), "int32": (-999, 999), "scale": (0.01, 0.1)}
        values = numbers.uniform(*ranges.get(dtype, (-4, 4)), list(map(int, shape)))
        return np.floor(values).astype(dtype) if "int" in dtype else values.astype("float32")

    def constant(found):
        arrays.append(draw(found[1]))
        return f"meta[relay.Constant][{len(arrays) - 1}]"

    inputs, body = list(map(draw, params.split(","))), re.sub("<(.*?)>", constant, body)
    typed = ", ".join(f"%{name}: Tensor[{x.shape}, {x.dtype}]" for name, x in zip("ab", inputs, strict=False))
    text = f'#[version = "0.0.5"]\ndef @main({typed.replace(",)", ")")}) {{\n  {body}\n}}\n'
    return text + (metadata(arrays) if arrays else ""), inputs


def tvm_answers(text, inputs):
    """TVM's outputs, and the text that it prints once it has inferred types."""
    import tvm
    from tvm import relay

    module = relay.transform.InferType()(relay.parse(text))
    printed = module.astext().encode()
    if re.search("  nn.conv2d.*groups=1", text):  # TVM runs only some layouts
        module = relay.transform.ConvertLayout({"nn.conv2d": ["NCHW", "OIHW"]})(module)
    with tvm.transform.PassContext(opt_level=1):
        outputs = relay.create_executor("graph", module, tvm.cpu(), "llvm").evaluate()(*inputs)
    return [y.numpy() for y in (outputs if isinstance(outputs, list) else [outputs])], printed


if __name__ == "__main__":
    os.environ["TOPHUB_LOCATION"] = "NONE"  # or TVM tries to download tuning records
    answers = {}
    for name, parts in CASES.items():
        outputs, printed = tvm_answers(*function(*parts))
        answers |= {f"{name}:{at}": y for at, y in enumerate(outputs)}
        answers[f"{name}:printed"] = np.frombuffer(printed, "uint8")
    np.savez_compressed(ANSWERS, **answers)

"""Seeded TFLite models of one operator each. With LiteRT installed, running this module records its answers."""

import math
import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import flatbuffers
import numpy as np
import tflite

ANSWERS = Path(__file__).parent / "data" / "litert_answers.npz"
RECORDED_SEEDS = range(2)


@dataclass(eq=False)
class T:
    """A tensor of a model. One with `data` is a constant."""

    shape: tuple
    dtype: str
    scale: object = None
    zero: object = 0
    axis: int = 0
    data: object = None
    name: str = ""
    example: object = None
    signature: object = None
    details: int = 0


def write(nodes, outputs=None, old_codes=True):
    """The file of some nodes, each (operator, inputs, outputs, name of its options, their fields)."""
    builder = flatbuffers.Builder()

    def table(kind, /, **fields):
        fields = {field: vector(value) if isinstance(value, list) else value for field, value in fields.items()}
        getattr(tflite, f"{kind}Start")(builder)
        for field, value in fields.items():
            getattr(tflite, f"{kind}Add{field}")(builder, value)
        return getattr(tflite, f"{kind}End")(builder)

    def vector(values, dtype="int32"):
        return builder.CreateNumpyVector(np.array(values, dtype).ravel())

    def tables(offsets):
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    def tensor(number, x):
        fields = {"Shape": vector(x.shape), "Type": getattr(tflite.TensorType, x.dtype.upper()), "Buffer": number + 1}
        if x.scale is not None:
            scale, zero = vector(x.scale, "float32"), vector(np.broadcast_to(x.zero, np.shape(x.scale)), "int64")
            about = table("QuantizationParameters", Scale=scale, ZeroPoint=zero, QuantizedDimension=x.axis)
            fields["Quantization"] = about
        if x.details:
            fields["Quantization"] = table("QuantizationParameters", DetailsType=x.details)
        if x.signature:
            fields["ShapeSignature"] = x.signature
        return table("Tensor", Name=builder.CreateString(x.name or f"t{number}"), **fields)

    def numbers(some):
        return vector([-1 if x is None else tensors.index(x) for x in some])

    def operator(place, _, inputs, results, options=None, fields=None):
        more = {}
        if options:
            kind = f"{options}Options"
            more = {"BuiltinOptionsType": getattr(tflite.BuiltinOptions, kind), "BuiltinOptions": table(kind, **fields)}
        return table("Operator", OpcodeIndex=place, Inputs=numbers(inputs), Outputs=numbers(results), **more)

    def code(name):
        number = getattr(tflite.BuiltinOperator, name, tflite.BuiltinOperator.CUSTOM)
        fields = {"DeprecatedBuiltinCode": min(number, 127) * old_codes, "BuiltinCode": number}
        return table("OperatorCode", CustomCode=builder.CreateString(name), **fields)

    def buffer(data):
        return table("Buffer") if data is None else table("Buffer", Data=vector(np.ravel(data).view("uint8"), "uint8"))

    tensors = list(dict.fromkeys(x for node in nodes for x in (*node[1], *node[2]) if x))
    graph = table(
        "SubGraph",
        Tensors=tables([tensor(*pair) for pair in enumerate(tensors)]),
        Inputs=numbers(inputs_of(nodes)),
        Outputs=numbers(outputs or nodes[-1][2]),
        Operators=tables([operator(place, *node) for place, node in enumerate(nodes)]),
    )
    buffers = tables([buffer(None), *(buffer(x.data) for x in tensors)])
    codes = tables([code(node[0]) for node in nodes])
    builder.Finish(table("Model", Version=3, OperatorCodes=codes, Subgraphs=tables([graph]), Buffers=buffers), b"TFL3")
    return bytes(builder.Output())


def inputs_of(nodes):
    made = [y for node in nodes for y in node[2]]
    return list(dict.fromkeys(x for node in nodes for x in node[1] if x and x.data is None and x not in made))


def ints(values):
    return T(np.shape(values), "int32", data=np.array(values, "int32"))


class Maker:
    """Draws the nodes of a model whose activations have one dtype. Scales are often powers of two, to meet ties."""

    def __init__(self, dtype, seed):
        self.dtype, self.quantized = dtype, dtype != "float32"
        self.pick, self.numbers = random.Random(seed), np.random.RandomState(seed)

    def values(self, shape, dtype):
        if "float" in dtype:
            return self.numbers.uniform(-4, 4, shape).astype(dtype)
        return self.numbers.randint(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)

    def scale(self, about):
        power = 2.0 ** round(math.log2(about) + self.pick.uniform(-1, 1))
        return power if self.pick.random() < 0.3 else power * self.pick.uniform(0.7, 1.4)

    def tensor(self, shape, about=0.05, dtype=None):
        dtype = dtype or self.dtype
        if dtype == "float32":
            return T(shape, dtype)
        return T(shape, dtype, self.scale(about), self.pick.randint(-128, 40) + 128 * (dtype == "uint8"))

    def image(self):
        return self.tensor((self.pick.randint(1, 2), *(self.pick.randint(5, 8) for _ in "hw"), self.pick.randint(2, 5)))

    def like(self, x, shape):
        return T(shape, x.dtype, x.scale, x.zero)

    def fused(self):
        return {"FusedActivationFunction": self.pick.choice([0, 0, 0, 1, 1, 2, 3])}

    def window(self, x, kernel, dilations=(1, 1)):
        strides, valid = [self.pick.randint(1, 3) for _ in "hw"], self.pick.randint(0, 1)
        axes = zip(x.shape[1:3], kernel, strides, dilations, strict=True)
        space = [(n - 1 - valid * (size - 1) * dilation) // stride + 1 for n, size, stride, dilation in axes]
        return (x.shape[0], *space), {"Padding": valid, "StrideH": strides[0], "StrideW": strides[1], **self.fused()}

    def weights(self, x, shape, axis):
        """Weights and a bias. Some channels are all but dead, and others have a multiplier above 1."""
        count = shape[axis]
        if not self.quantized:
            return [T(s, "float32", data=self.values(s, "float32") / 4) for s in (shape, (count,))]
        scale, zero, data = self.scale(0.003), 0, self.values(shape, self.dtype)
        if self.dtype == "uint8":
            zero = self.pick.randint(100, 150)
        elif self.pick.random() < 0.7:
            odd = [1e-12, 1e-7, 2] if self.pick.random() < 0.3 else []
            scale = np.array([self.scale(self.pick.choice([0.003] * 3 + odd)) for _ in range(count)], "float32")
        bias = T((count,), "int32", x.scale * scale, data=self.numbers.randint(-9000, 9000, count).astype("int32"))
        return [T(shape, self.dtype, scale, zero, axis, np.maximum(data, -127 * (self.dtype == "int8"))), bias]

    def conv(self, depthwise):
        x, kernel, dilations = self.image(), *([self.pick.randint(1, most) for _ in "hw"] for most in (3, 2))
        start, fields = self.window(x, kernel, dilations)
        fields |= {"DilationHFactor": dilations[0], "DilationWFactor": dilations[1]}
        count = self.pick.randint(1, 3) * x.shape[3]
        y = self.tensor((*start, count))
        if depthwise:
            fields["DepthMultiplier"] = count // x.shape[3]
            return [
                ("DEPTHWISE_CONV_2D", [x, *self.weights(x, (1, *kernel, count), 3)], [y], "DepthwiseConv2D", fields)
            ]
        depth = self.pick.choice([x.shape[3], x.shape[3], 1])
        return [("CONV_2D", [x, *self.weights(x, (count, *kernel, depth), 0)], [y], "Conv2D", fields)]

    def dense(self):
        x, count, keep = self.image(), self.pick.randint(1, 9), self.pick.randint(0, 1)
        weight, bias = self.weights(x, (count, x.shape[3]), 0)
        y = self.tensor((*x.shape[:3], count) if keep else (math.prod(x.shape[:3]), count))
        inputs = [x, weight, self.pick.choice([bias, bias, None])]
        return [("FULLY_CONNECTED", inputs, [y], "FullyConnected", {"KeepNumDims": keep, **self.fused()})]

    def near_ties(self, name):
        """Each channel's sums cross the middle between two results, where the last bits of the multiplier decide."""
        x, y, about = (
            T((1, 1, 7, 1), self.dtype, 0.0137, 9),
            self.tensor((1, 1, 7, 40)),
            2.0 ** self.pick.randint(-20, -6),
        )
        varied = self.dtype == "int8" and self.pick.random() < 0.5
        scale = np.float32([self.scale(about) for _ in range(40)] if varied else self.scale(about))
        middles = self.numbers.randint(-128, 127, 40) + 128 * (self.dtype == "uint8") + 0.5 - y.zero
        bias = T((40,), "int32", x.scale * scale, data=np.int32(middles * y.scale / x.scale / np.float64(scale)))
        x.example = np.arange(6, 13, dtype=self.dtype).reshape(x.shape)
        shape = (40, 1, 1, 1) if name == "CONV_2D" else (40, 1)
        options = ("Conv2D", {"StrideH": 1, "StrideW": 1}) if len(shape) > 2 else ("FullyConnected", {"KeepNumDims": 1})
        return [(name, [x, T(shape, self.dtype, scale, data=np.ones(shape, self.dtype)), bias], [y], *options)]

    def pool(self, name):
        x, kernel = self.image(), [self.pick.randint(1, 4) for _ in "hw"]
        start, fields = self.window(x, kernel)
        fields |= {"FilterHeight": kernel[0], "FilterWidth": kernel[1]}
        return [(name, [x], [self.like(x, (*start, x.shape[3]))], "Pool2D", fields)]

    def binary(self, name):
        x = self.image()
        other = self.tensor(self.pick.choice([x.shape, x.shape, x.shape[3:], (1, x.shape[1], 1, 1)]))
        if name in ("MAXIMUM", "MINIMUM"):
            return [(name, [x, self.like(x, other.shape)], [self.like(x, x.shape)])]
        return [(name, [x, other], [self.tensor(x.shape, 0.3 if name == "MUL" else 0.1)], name.title(), self.fused())]

    def unary(self, name):
        x = self.tensor((self.pick.randint(10, 30), self.pick.randint(1, 40)), self.pick.choice([0.002, 0.05, 0.3]))
        y, options = self.tensor(x.shape, x.scale or 1), ()
        if self.quantized and name in ("SOFTMAX", "LOGISTIC", "TANH"):
            y.scale, y.zero = (1 / 128, 0) if name == "TANH" else (1 / 256, -128)
            y.zero += 128 * (self.dtype == "uint8")
        if name in ("SOFTMAX", "LEAKY_RELU"):
            value = self.pick.choice([1.0, 0.3])
            options = ("Softmax", {"Beta": value}) if name == "SOFTMAX" else ("LeakyRelu", {"Alpha": value})
        return [(name, [x], [y], *options)]

    def convert(self, name, source, result):
        x = self.image()
        return [(name, [self.tensor(x.shape, 0.03, source)], [self.tensor(x.shape, 0.03, result)])]

    def reduce(self, name):
        x, axes, keep = self.image(), self.pick.choice([[1, 2], [1, 2], [-1], [2, 0]]), self.pick.randint(0, 1)
        shape = np.zeros(x.shape).sum(tuple(axes), keepdims=keep).shape
        same = "REDUCE" in name or self.pick.random() < 0.3
        y = self.like(x, shape) if same else self.tensor(shape, 0.5 if name == "SUM" else 0.03)
        return [(name, [x, ints(axes)], [y], "Reducer", {"KeepDims": keep})]

    def move(self, name):
        x, axis = self.image(), self.pick.randint(1, 3)
        a, others = np.zeros(x.shape), [self.like(x, x.shape) for _ in range(2)]
        widths, fill = self.numbers.randint(0, 3, (4, 2)), self.like(x, ())
        fill.data = self.values((), self.dtype)
        bounds = map(ints, ([0, -1, 4, 1], [9, 0, 0, 9], [1, 1, -2, 1]))
        masks = {"BeginMask": 8, "EndMask": 4, "ShrinkAxisMask": 2}
        inputs, result, *options = {
            "RESHAPE": ([x, ints([-1, x.shape[1]])], a.reshape(-1, x.shape[1])),
            "EXPAND_DIMS": ([x, ints(axis)], np.expand_dims(a, axis)),
            "SQUEEZE": ([x], a.squeeze(), "Squeeze", {}),
            "PAD": ([x, ints(widths)], np.pad(a, widths)),
            "PADV2": ([x, ints(widths), fill], np.pad(a, widths)),
            "TRANSPOSE": ([x, ints([2, 0, 3, 1])], a.transpose(2, 0, 3, 1)),
            "SLICE": ([x, ints([0, 1, 2, 1]), ints([1, -1, 3, -1])], a[:1, 1:, 2:5, 1:]),
            "STRIDED_SLICE": ([x, *bounds], a[:, -1, 4::-2], "StridedSlice", masks),
            "CONCATENATION": ([x, *others], np.concatenate([a] * 3, axis), "Concatenation", {"Axis": axis - 4}),
            "PACK": ([x, *others], np.stack([a] * 3, axis), "Pack", {"Axis": axis, "ValuesCount": 3}),
        }[name]
        return [(name, inputs, [self.like(x, result.shape)], *options)]

    def fine_product(self):
        """Scales whose quotient rounds some products differently if it is worked out in float32."""
        x, y = T((256, 1), "int8", 0.06508861482143402), T((256,), "int8", 0.06552405655384064)
        x.example = y.example = np.arange(-128, 128, dtype="int8")
        x.example = x.example[:, None]
        product, total = T((256, 256), "int8", 0.3797492980957031), T((256,), "int32")
        wide = T((256, 256), "int32")
        nodes = [("MUL", [x, y], [product], "Mul", {}), ("CAST", [product], [wide])]
        return [*nodes, ("SUM", [wide, ints([0])], [total], "Reducer", {})]

    def split(self):
        x = self.tensor((2, 6, 3))
        return [("SPLIT", [ints(-2), x], [self.like(x, (2, 2, 3)) for _ in range(3)], "Split", {"NumSplits": 3})]

    def arg(self, name):
        options = name.title().replace("_", ""), {"OutputType": tflite.TensorType.INT32}
        return [(name, [self.tensor((9, 40)), ints(1)], [T((9,), "int32")], *options)]

    def flatten(self):
        """Keras's Flatten, with the shape worked out in the model."""
        x, shape, batch, packed = self.image(), T((4,), "int32"), T((), "int32"), T((2,), "int32")
        return [
            ("SHAPE", [x], [shape], "Shape", {"OutType": tflite.TensorType.INT32}),
            ("STRIDED_SLICE", [shape, ints([0]), ints([1]), ints([1])], [batch], "StridedSlice", {"ShrinkAxisMask": 1}),
            ("PACK", [batch, ints(-1)], [packed], "Pack", {"ValuesCount": 2}),
            ("RESHAPE", [x, packed], [self.like(x, (x.shape[0], math.prod(x.shape[1:])))]),
        ]

    def half_weights(self):
        (node,) = self.conv(False)
        weight = node[1][1]
        stored, weight.data = T(weight.shape, "float16", data=weight.data.astype("float16")), None
        return [("DEQUANTIZE", [stored], [weight]), node]


def _named(method, names):
    return {name: partial(method, name=name) for name in names.split()}


_ANY_DTYPE = {
    "CONV_2D": partial(Maker.conv, depthwise=False),
    "DEPTHWISE_CONV_2D": partial(Maker.conv, depthwise=True),
    "FULLY_CONNECTED": Maker.dense,
    **_named(Maker.pool, "AVERAGE_POOL_2D MAX_POOL_2D"),
    **_named(Maker.binary, "ADD SUB MUL"),
    **_named(Maker.unary, "SOFTMAX LOGISTIC TANH RELU RELU6 RELU_N1_TO_1 LEAKY_RELU"),
    **_named(Maker.reduce, "MEAN SUM"),
}
_TIES = {f"{name}.ties": make for name, make in _named(Maker.near_ties, "CONV_2D FULLY_CONNECTED").items()}
_INT8 = {
    **_TIES,
    "SPLIT": Maker.split,
    "MUL.fine": Maker.fine_product,
    "SHAPE": Maker.flatten,
    "QUANTIZE": partial(Maker.convert, name="QUANTIZE", source="float32", result="int8"),
    "QUANTIZE.from_uint8": partial(Maker.convert, name="QUANTIZE", source="uint8", result="int8"),
    "QUANTIZE.to_uint8": partial(Maker.convert, name="QUANTIZE", source="int8", result="uint8"),
    "DEQUANTIZE": partial(Maker.convert, name="DEQUANTIZE", source="int8", result="float32"),
    **_named(Maker.binary, "MAXIMUM MINIMUM"),
    **_named(Maker.reduce, "REDUCE_MAX REDUCE_MIN"),
    **_named(Maker.arg, "ARG_MAX ARG_MIN"),
    **_named(Maker.move, "RESHAPE EXPAND_DIMS SQUEEZE PAD PADV2 TRANSPOSE SLICE STRIDED_SLICE CONCATENATION PACK"),
}
_FLOAT = {
    "DEQUANTIZE": Maker.half_weights,
    "CAST": lambda maker: [("CAST", [T((9,), "float32")], [T((9,), "int32")])],
    **_named(Maker.binary, "DIV"),
    **_named(Maker.unary, "ABS EXP LOG NEG SQRT RSQRT SQUARE LOG_SOFTMAX HARD_SWISH"),
    **_named(Maker.move, "PAD CONCATENATION"),
}
CASES = {
    f"{dtype}-{name}": make
    for dtype, more in (("int8", _INT8), ("uint8", _TIES), ("float32", _FLOAT))
    for name, make in (_ANY_DTYPE | more).items()
}


def case(name, seed):
    """A model's file, and inputs for it."""
    maker = Maker(name.partition("-")[0], seed * 1000 + sum(name.encode()) % 1000)
    nodes = CASES[name](maker)
    return write(nodes), [maker.values(x.shape, x.dtype) if x.example is None else x.example for x in inputs_of(nodes)]


def litert(model, inputs):
    """The outputs of LiteRT's reference kernels, stacked."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    peer = Interpreter(model_content=model, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    peer.allocate_tensors()
    for port, x in zip(peer.get_input_details(), inputs, strict=True):
        peer.set_tensor(port["index"], x)
    peer.invoke()
    return np.stack([peer.get_tensor(port["index"]) for port in peer.get_output_details()])


if __name__ == "__main__":
    seeds = {name: RECORDED_SEEDS[: 1 if name.startswith("float") else None] for name in CASES}
    np.savez_compressed(ANSWERS, **{f"{name}:{n}": litert(*case(name, n)) for name in CASES for n in seeds[name]})

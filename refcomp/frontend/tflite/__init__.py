"""The TFLite reader: from a file's tables to a graph."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refcomp import ops
from refcomp.frontend.layers import MISFITS, need, within_limits
from refcomp.frontend.tflite.operators import READERS, Call, Options, Value
from refcomp.ops import te
from refcomp.spec.graph import Graph, leaves
from refcomp.spec.limits import MAX_CALLS, MAX_RANK
from refcomp.spec.tensor import Tensor
from refcomp.support.errors import Error, InvalidProgram
from refcomp.support.extras import lacking

try:
    import tflite
except ImportError:
    raise Error(lacking("reading a TFLite model", "arm")) from None


def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if name[0] != "_"}


_OPERATORS, _OPTIONS, _DTYPES = map(_names, (tflite.BuiltinOperator, tflite.BuiltinOptions, tflite.TensorType))
_BUILTIN_CODE = 10
"""The place of that field. The schema takes the larger of it and the older one, which the tflite package does not."""


class _NoOptions:
    """What LiteRT makes of an operator without its table of options: each one is 0."""

    def __getattr__(self, field: str) -> Callable[..., int]:
        return lambda: 0


def _list(table: object, field: str, most: int = MAX_CALLS) -> list[Any]:
    """A vector in a table: of numbers, or of tables."""
    count = getattr(table, f"{field}Length")()
    need(count <= most, f"a list of {field.lower()} has {count:,} entries, and the limit is {most:,}")
    return [getattr(table, field)(at) for at in range(count)]


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


class _Model:
    """The first subgraph of a file. `values` has the tensors that are defined so far, by number."""

    def __init__(self, data: bytes) -> None:
        need(data[4:8] == b"TFL3", "this is not a TFLite model: it lacks the identifier TFL3")
        self.data, self.root = data, tflite.Model.GetRootAs(data)
        need(self.root.Version() == 3, f"this is version {self.root.Version()} of the schema, and refcomp reads 3")
        need(self.root.SubgraphsLength(), "the model has no subgraph")
        self.graph = self.root.Subgraphs(0)
        self.tensors = dict(enumerate(_list(self.graph, "Tensors", 4 * MAX_CALLS)))
        self.codes, self.values = _list(self.root, "OperatorCodes"), dict[int, Value]()

    def name(self, number: int) -> str:
        need(number in self.tensors, f"there is no tensor {number}")
        return _text(self.tensors[number].Name()) or f"tensor_{number}"

    def number(self, wanted: object) -> int:
        """The tensor with some name or number."""
        found = [n for n in self.tensors if wanted in (n, str(n), self.name(n))]
        if not found:
            results = [n for node in _list(self.graph, "Operators") for n in _list(node, "Outputs")]
            listed = "".join(f"\n  {n}: {self.name(n)[:100]}" for n in results[-20:])
            raise InvalidProgram(f"there is no tensor {wanted!r}. The last results, by number and name, are:{listed}")
        return found[0]

    def declared(self, number: int) -> Value:
        """A tensor as the file describes it, without its contents."""
        name, table = self.name(number), self.tensors[number]
        shape, dtype = _list(table, "Shape", MAX_RANK), _DTYPES.get(table.Type(), "unknown").lower()
        need(not table.Sparsity() and not table.IsVariable(), f"{name} is sparse or variable, which is not supported")
        x, about = within_limits(te.placeholder(shape, dtype, name)), table.Quantization()
        custom = about and about.DetailsType()
        need(not custom, f"{name} is quantised in blocks or a custom way, which is not supported")
        if not (about and about.ScaleLength() and x.dtype.is_int):
            return Value(x)
        scale, zero, axis = about.ScaleAsNumpy(), about.ZeroPointAsNumpy(), about.QuantizedDimension()
        fits = np.size(zero) in (1, scale.size) and np.all((x.dtype.lowest <= zero) & (zero <= x.dtype.highest))
        need(fits and np.all(np.isfinite(scale) & (scale >= 0)), f"{name} has an impossible scale or zero point")
        along = axis * (x.ndim > 1)  # a depthwise bias is often given its weights' axis
        counted = scale.size == 1 or (scale.size,) == x.shape[along:][:1]
        need(counted, f"{name} has not one scale for each of axis {axis}")
        return Value(x, scale.astype(np.float64).squeeze(), np.squeeze(zero), along % max(x.ndim, 1))

    def value(self, number: int) -> Value:
        """A result so far, or a constant."""
        if number not in self.values:
            value = self.declared(number)
            x, place = value.tensor, self.tensors[number].Buffer()
            need(place < self.root.BuffersLength(), f"{x.name} is in the buffer {place}, which does not exist")
            buffer, size = self.root.Buffers(place), math.prod(x.shape) * x.dtype.bytes
            start = buffer.Offset()  # a file over 2 GiB keeps its data after the tables
            raw = buffer.DataAsNumpy() if buffer.DataLength() else self.data[start : start + buffer.Size()]
            need(len(raw) == size, f"{x.name} is no earlier result, and has {len(raw)} bytes of data for {x}")
            array = np.frombuffer(raw, x.dtype.numpy).reshape(x.shape)
            self.values[number] = value._replace(tensor=ops.constant(array))
        return self.values[number]

    def kind(self, node: tflite.Operator) -> str:
        code = self.codes[node.OpcodeIndex()]
        at = code._tab.Offset(_BUILTIN_CODE)
        number = max(code.DeprecatedBuiltinCode(), at and struct.unpack_from("<i", self.data, code._tab.Pos + at)[0])
        name = _OPERATORS.get(number, f"number {number}")
        return f"the custom {_text(code.CustomCode())!r:.60}" if name == "CUSTOM" else name

    def needed(self, outputs: Sequence[int]) -> list[tuple[int, tflite.Operator]]:
        """The operators that some tensors depend on, with their numbers."""
        wanted, nodes = set(outputs), []
        for place, node in reversed(list(enumerate(_list(self.graph, "Operators")))):
            if wanted.intersection(_list(node, "Outputs")):
                wanted.update(_list(node, "Inputs"))
                nodes.append((place, node))
        missing = sorted({self.kind(node) for _, node in nodes} - READERS.keys())
        need(not missing, f"these operators are not supported: {', '.join(missing)}")
        return nodes[::-1]

    def apply(self, node: tflite.Operator) -> None:
        options: Options = _NoOptions()
        numbers = _list(node, "Outputs")
        if node.BuiltinOptionsType() and (table := node.BuiltinOptions()):
            options = getattr(tflite, _OPTIONS[node.BuiltinOptionsType()])()
            options.Init(table.Bytes, table.Pos)
        inputs = [self.value(number) for number in _list(node, "Inputs") if number != -1]
        outputs = list(map(self.declared, numbers))
        results = READERS[self.kind(node)](Call(outputs[0], options), *inputs)
        for number, value, y in zip(numbers, outputs, leaves(results, Tensor), strict=True):
            need(self.describes(number, y), f"it gives {y}, but the file says {value.tensor}")
            self.values[number] = value._replace(tensor=within_limits(y))

    def describes(self, number: int, y: Tensor) -> bool:
        """Whether a result fits its tensor, of which the file may leave open the rank, or any extent as -1."""
        table, stored = self.tensors[number], self.declared(number).tensor
        shape = _list(table, "ShapeSignature", MAX_RANK) or stored.shape
        fits = len(shape) == y.ndim and all(n in (-1, extent) for n, extent in zip(shape, y.shape, strict=True))
        return y.dtype is stored.dtype and (fits or not (shape or table.HasRank()))


@np.errstate(all="ignore")
def read(data: bytes, origin: str, outputs: Sequence[object] | None) -> Graph:
    """The graph of a model, with the tensors that `outputs` names or numbers in place of its own outputs."""
    place = origin
    try:
        model = _Model(data)
        sources = _list(model.graph, "Inputs")
        numbers = _list(model.graph, "Outputs") if outputs is None else list(map(model.number, outputs))
        model.values = {number: model.declared(number) for number in sources}
        inputs = [model.values[number].tensor for number in sources]
        for at, node in model.needed(numbers):
            place = f"{origin}, operator {at} ({model.kind(node)})"
            model.apply(node)
        place = origin
        graph = Graph.of(inputs, [model.value(number).tensor for number in numbers])
        return graph.but(output_names=tuple(map(model.name, numbers)))
    except InvalidProgram as error:
        raise InvalidProgram(f"{place}: {error}") from None
    except MISFITS as error:
        raise InvalidProgram(f"{place}: the file is truncated or corrupt") from error


def quantization(data: bytes, names: Sequence[str]) -> list[tuple[float, int] | None]:
    """The scale and zero point of each named tensor that has one of each, in a model that `read` accepts."""
    model = _Model(data)
    numbers = {model.name(number): number for number in reversed(model.tensors)}
    values = [model.declared(numbers[name]) if name in numbers else None for name in names]
    return [(float(x.scale), int(x.zero)) if x and x.scale is not None and not x.scale.ndim else None for x in values]

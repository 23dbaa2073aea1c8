"""Turns the nodes of an FX graph into records, from their schemas and the fake values in `meta["val"]`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter, getitem

import numpy as np
import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from refcomp import ops
from refcomp.frontend.torch.readers import READERS
from refcomp.frontend.torch.records import Block, Step
from refcomp.frontend.torch.symbols import SYMBOLIC, Symbols
from refcomp.spec.dtypes import BF16, BOOL, INDEX, DType
from refcomp.spec.expr import Buffer, Const, Expr, only_sizes
from refcomp.spec.tensor import Data
from refcomp.support.errors import InvalidProgram

NUMBERS = (*SYMBOLIC, int, float)
_DTYPES = {getattr(torch, dtype): dtype for dtype in DType}
_PLACEMENT = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad")
"""Keywords that a result's fake value answers, or that do not touch its elements."""
_SEARCHES = ("searchsorted", "bucketize")


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise InvalidProgram(f"{dtype} is not supported")
    return _DTYPES[dtype]


def data_of(weight: torch.Tensor | np.ndarray) -> Data:
    """A copy of a weight's elements."""
    if isinstance(weight, torch.Tensor):
        with _disable_current_modes():  # a back end is called under a fake mode
            plain, halves = weight.detach().cpu().resolve_neg(), dtype_of(weight.dtype) is BF16
            weight = plain.view(torch.int16).numpy().view(BF16.numpy) if halves else plain.numpy()
    return ops.constant(weight).constant


def name_of(target: object) -> str:
    """An operator as `READERS` has it, such as "add.Tensor", "relu" or "higher_order.cond"."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    if isinstance(target, torch._ops.OpOverload):
        return str(target).removeprefix("aten.").removesuffix(".default")
    return f"{getattr(target, '__module__', 'Tensor')}.{getattr(target, '__name__', target)}"


def title(node: Node) -> str:
    """What a message calls a node."""
    named = node.op in ("placeholder", "get_attr") or isinstance(node.target, torch._ops.OpOverload)
    return str(node.target) if named else name_of(node.target)


def value_of(x: object) -> object:
    """The fake value of a node, or what it gets from its module. Anything else is its own value."""
    if isinstance(x, Node):
        return attrgetter(x.target)(x.graph.owning_module) if x.op == "get_attr" else x.meta.get("val")
    return x


def is_formula(node: Node) -> bool:
    """Whether a node only works out a number, which its value then has as a formula."""
    is_aten = isinstance(node.target, torch._ops.OpOverload) and not name_of(node.target).startswith("sym_")
    return node.op == "call_function" and not is_aten and isinstance(node.meta.get("val"), NUMBERS)


def is_token(x: object) -> bool:
    """Whether it only orders side effects. It is traced as an empty tensor, and a call gives None for it."""
    users = x.users if isinstance(x, Node) else ()
    return any(name_of(user.target) == "higher_order.with_effects" and user.args[0] is x for user in users)


def _dense_order(x: torch.Tensor) -> list[int] | None:
    """The axes from the outermost in memory, if the elements fill a span of it."""
    rest = [axis for axis in range(x.ndim) if not statically_known_true(x.shape[axis] == 1)]
    order, span = list[int](), 1
    while fitting := [axis for axis in rest if statically_known_true(x.stride(axis) == span)]:
        rest.remove(axis := fitting[0])
        order, span = [axis, *order], span * x.shape[axis]
    return None if rest else [*(axis for axis in range(x.ndim) if axis not in order), *order]


class Converter:
    """Makes the records of one graph. `label` names a node's tensor.

    Under torch.compile an input may start anywhere in its storage. With `whole_inputs`, each starts at 0.
    """

    def __init__(self, symbols: Symbols, label: Callable[[Node], str] = str, whole_inputs: bool = False) -> None:
        self.symbols, self.label, self.whole_inputs = symbols, label, whole_inputs

    def record(self, name: str, value: object) -> Buffer | Expr:
        if isinstance(value, NUMBERS):
            return self.symbols(value)
        if not isinstance(value, torch.Tensor):
            raise InvalidProgram(f"a {type(value).__name__} is neither a tensor nor a number")
        if value.layout is not torch.strided or value.is_nested or value.is_meta:
            raise InvalidProgram("sparse, nested and meta tensors are not supported")
        return Buffer(name, tuple(map(self.symbols, value.shape)), dtype_of(value.dtype))

    def reference(self, node: Node) -> Buffer | Expr:
        """A node's value. One of several results is known by its place."""
        picks = node.target is getitem and isinstance(value_of(node.args[0]), tuple | list)
        return self.record(f"{self.label(node.args[0])}.{node.args[1]}" if picks else self.label(node), value_of(node))

    def argument(self, x: object, computes: bool = True) -> object:
        """Only what an operator `computes` with may be a value. Its sizes and options must be known beforehand."""
        if isinstance(x, list | tuple):
            return tuple(self.argument(part, computes) for part in x)
        if isinstance(value := value_of(x), GraphModule):
            return self.block(value, {}, value.graph.find_nodes(op="placeholder"))
        if isinstance(x, (Node, *SYMBOLIC)):
            found = self.reference(x) if isinstance(x, Node) else self.symbols(x)
            if isinstance(found, Expr) and not computes and not isinstance(found, Const) and not _is_size(found):
                raise InvalidProgram(f"{value} is known only as the graph runs, and is not a size with a bound")
            return found.value if isinstance(found, Const) else found
        if isinstance(x, torch.dtype | torch.device | torch.layout | torch.memory_format):
            return str(x)
        if isinstance(x, torch._ops.OperatorBase):
            return name_of(x)
        if not isinstance(x, int | float | str | None):
            raise InvalidProgram(f"an argument of the type {type(x).__name__} is not supported")
        return x

    def _arguments(self, node: Node) -> tuple[list[object], dict[str, object]]:
        if not isinstance(node.target, torch._ops.OpOverload):
            own = node.args[1:] if is_token(node.args[0]) else node.args
            return list(map(self.argument, own)), {key: self.argument(x) for key, x in node.kwargs.items()}
        params = node.target._schema.arguments
        given = dict(zip((param.name for param in params), node.args, strict=False)) | node.kwargs
        values = {param.name: given.get(param.name, param.default_value) for param in params}
        if name_of(node.target).startswith("as_strided"):
            values |= self._storage(node, values)
        positional, keywords = [], {}
        for param in params:
            computes = "number" in str(param.type) or "Tensor" in str(param.type)
            if not param.kwarg_only:
                positional.append(self.argument(values[param.name], computes))
            elif param.name not in _PLACEMENT:
                keywords[param.name] = self.argument(values[param.name], computes)
        return positional, keywords

    def _storage(self, node: Node, values: Mapping[str, object]) -> dict[str, object]:
        """For `as_strided`: a dense tensor that has all that it addresses; and the order of its axes and the offset."""
        size, stride, offset = (map_arg(values[key], value_of) for key in ("size", "stride", "storage_offset"))
        chain: list[Node] = [values["self"]]
        while (source := chain[-1].args[:1]) and (chain[-1].target is getitem or _is_view(chain[-1])):
            if chain[-1].target is getitem and not _is_view(source[0]):
                break
            chain += source
        if offset is not None and chain[-1].op == "placeholder" and not self.whole_inputs:
            raise InvalidProgram("an offset into the storage of an input may mean another element at each call")
        start = chain[0].meta["val"].storage_offset() if offset is None else offset
        reach = sum((n - 1) * step for n, step in zip(size, stride, strict=True))
        for base in chain[:1] if "src" in values else chain:
            if isinstance(x := value_of(base), torch.Tensor) and (order := _dense_order(x)) is not None:
                first = start - x.storage_offset()
                if 0 in size or (
                    statically_known_true(first >= 0) and statically_known_true(first + reach < x.numel())
                ):
                    return {"self": base, "storage_offset": (order, first)}
        raise InvalidProgram("it addresses storage that is not within a dense tensor")

    def step(self, node: Node) -> Step:
        if node.op != "call_function" or (name := name_of(node.target)) not in READERS:
            raise InvalidProgram("this operator is not supported")
        positional, keywords = self._arguments(node)
        label, promoted = self.label(node), None
        if isinstance(value := node.meta.get("val"), tuple | list):
            read = {0, *(user.args[1] for user in node.users if user.target is getitem and user.users)}
            every = any(user.target is not getitem for user in node.users)
            wanted = [y if every or at in read else None for at, y in enumerate(value)]
            results = [y if y is None else self.record(f"{label}.{at}", y) for at, y in enumerate(wanted)]
        else:
            results = [] if value is None else [self.record(label, value)]
        operands = list(map(value_of, node.args[:2]))
        tests = bool(results) and getattr(results[0], "dtype", None) is BOOL
        if (tests or name.startswith(_SEARCHES)) and [isinstance(x, (torch.Tensor, *NUMBERS)) for x in operands] == [
            1,
            1,
        ]:
            promoted = dtype_of(
                elementwise_dtypes(*operands, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1]
            )
        return Step(name, tuple(positional), tuple(keywords.items()), tuple(results), promoted)

    def block(
        self,
        module: GraphModule,
        constants: Mapping[str, torch.Tensor | np.ndarray],
        inputs: Iterable[Node],
        outputs: Sequence[object] | None = None,
    ) -> Block:
        """A module's graph, in which some placeholders are `constants`. It names all that is wrong with it at once."""
        weights, steps, faults = [], [], dict[str, None]()
        for node in module.graph.nodes:
            try:
                weight = value_of(node) if node.op == "get_attr" else constants.get(node.name)
                if isinstance(weight, torch.Tensor | np.ndarray):
                    weights += [(self.record(node.name, value_of(node)), data_of(weight))] if node.users else []
                elif node.op.startswith("call") and node.target is not getitem and not is_formula(node):
                    steps.append(self.step(node))
            except InvalidProgram as error:
                faults[f"{title(node)}: {error}"] = None
        if faults:
            raise InvalidProgram("; ".join(faults))
        results = [y for y in (results_of(module) if outputs is None else outputs) if y is not None]
        ends = tuple(self.reference(y) if isinstance(y, Node) else self.record("", y) for y in results)
        return Block(tuple(map(self.reference, inputs)), tuple(weights), tuple(steps), ends)  # type: ignore[arg-type]


def results_of(module: GraphModule) -> Sequence[object]:
    """What a module's graph returns."""
    returned = module.graph.output_node().args[0]
    return returned if isinstance(returned, list | tuple) else [returned]


def _is_size(expr: Expr) -> bool:
    return expr.dtype is INDEX and only_sizes(expr)


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or name_of(node.target) == "_unsafe_view"

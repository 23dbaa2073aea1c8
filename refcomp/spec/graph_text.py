"""The text form of a graph: one line for each call. Large constants appear by digest."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from refcomp.spec.dtypes import DType, as_dtype
from refcomp.spec.expr import DEFAULT_BOUND, Buffer, Const, Expr, Var
from refcomp.spec.graph import ALIASES, BIND_SIZE, CONTROL, Apply, Graph, call, freeze, leaves, trace
from refcomp.spec.ir import Func
from refcomp.spec.node import text_of
from refcomp.spec.scalar import Scalar, as_dim
from refcomp.spec.tensor import OPERATORS, Data, Tensor, constant, data_named
from refcomp.spec.text import printer
from refcomp.spec.text.expressions import Evaluator
from refcomp.spec.text.module import read_func
from refcomp.spec.text.source import ParseError, arguments, dotted, fail, plain
from refcomp.spec.text.spelling import VERSIONS
from refcomp.spec.text.values import held
from refcomp.support.errors import InvalidProgram
from refcomp.support.fenv import default_floats

INLINE_ELEMENTS = 256


def _value(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, Buffer | Graph | Expr):
        return printer.expression(value) if isinstance(value, Expr) else value.name
    return f"T.{value}" if isinstance(value, DType) else printer.literal(value)


def _typed(buffer: Buffer) -> str:
    shape = ", ".join(map(printer.expression, buffer.shape)) + "," * (len(buffer.shape) == 1)
    return f'{buffer.name}: R.Tensor(({shape}), "{buffer.dtype}")'


def _constant(buffer: Buffer, data: Data) -> str:
    contents: object = data.digest
    if data.array is not None and data.array.size <= INLINE_ELEMENTS:
        values = data.array.ravel().tolist()
        if not any(map(math.isnan, values)):  # the text would lose a NaN's bits
            contents = values
    return f"{_typed(buffer)} = R.constant({_value(contents)})"


def _call(node: Apply) -> str:
    texts = list(map(_value, node.arguments))
    if isinstance(node.callee, str):
        params = OPERATORS[node.callee].signature.parameters.values()
        named = next((at for at, value in enumerate(node.arguments) if not isinstance(value, Buffer)), len(texts))
        rest = list(zip(params, texts, strict=True))[named:]
        texts[named:] = [f"{p.name}={text}" for p, text in rest if p.default is p.empty or text != _value(p.default)]
    results = _typed(node.results[0]) if len(node.results) == 1 else ", ".join(r.name for r in node.results)
    callee = f"R.{node.callee}" if isinstance(node.callee, str) else node.callee.name
    return f"{results} = {callee}({', '.join(texts)})"


def lines(graph: Graph) -> list[str]:
    """A graph, with the funcs and the regions of its calls defined inside it."""
    labels = {"inputs": graph.input_names, "outputs": graph.output_names}
    written = [f'"{key}": {_value(names)}' for key, names in labels.items()]
    written += [f'"{ALIASES}": {_value(sum(graph.aliases, ()))}'] * bool(graph.aliases)
    bound = [node.arguments[1] for node in graph.nodes if node.callee == BIND_SIZE]
    body = [f"R.func_attr({{{', '.join(written)}}})", *map(printer.size_line, (*graph.sizes, *bound))]
    for callee in dict.fromkeys(item for node in graph.nodes for item in (node.callee, *node.regions)):
        if not isinstance(callee, str):
            body += ["", *(printer.function(callee) if isinstance(callee, Func) else lines(callee)), ""]
    body += [_constant(*pair) for pair in graph.constants]
    body += [*map(_call, graph.nodes), f"return {_value(graph.outputs)}"]
    return ["@R.function", f"def {graph.name}({', '.join(map(_typed, graph.inputs))}):", *printer.indent(body)]


@text_of.register
@default_floats()
def _text(graph: Graph) -> str:
    newer = graph.aliases or any(node.callee in CONTROL or node.aliases for node in graph.nodes)
    return printer.program(lines(graph), VERSIONS[bool(newer)])


class Reader:
    """Reads an `@R.function`. It calls the operators and funcs that the text names, so that their own checks apply.

    This is the form that `lines` prints. TVM's Relax, which has other operators and more statements, extends it.
    """

    def __init__(self) -> None:
        self.scope = Evaluator()
        self.names: dict[str, Any] = {}
        self.named: set[Tensor] = set()
        self.callees: dict[str, Func] = {}
        self.size_sources: list[Tensor] = []
        self.labels: dict[str, Any] = {}

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name) if name in self.names:
                return self.names[name]
            case ast.List(items) | ast.Tuple(items):
                return tuple(map(self.value, items))
            case ast.Attribute():
                return self.scope.dtype(node)
        found = self.scope.anything(node)
        if found is None or isinstance(found, int | float | str | tuple | Const):
            return found.value if isinstance(found, Const) else found
        return as_dim(Scalar(held(self.scope.as_value(found, node))))

    def declared(self, name: str, annotation: ast.expr | None, place: ast.AST) -> Any:
        """A placeholder of the type that an annotation states."""
        if annotation is None or dotted(annotation) != "R.Tensor":
            raise fail(place, f'{name} needs a type, such as R.Tensor((2, 3), "float32")')
        given = arguments(annotation, "shape dtype")
        return Tensor(tuple(self.value(given["shape"])), as_dtype(self.value(given["dtype"])), name)

    def results(self, node: ast.Call, wanted: Tensor | None) -> tuple[Tensor, ...]:
        name, values = dotted(node), [self.value(argument) for argument in node.args]
        if name == "R.constant" and wanted is not None and len(values) == 1:
            if not isinstance(values[0], str):
                return (constant(np.array(values[0], wanted.dtype.numpy).reshape(wanted.shape)),)
            data = data_named(values[0])
            if data.array is None:
                return (Tensor(wanted.shape, wanted.dtype, "", constant=data),)
            return (constant(data.array),)
        if name in self.callees and not node.keywords:
            return call(self.callees[name], values)
        if not name.startswith("R.") or name[2:] not in OPERATORS:
            raise fail(node, f"there is no operator or func `{name}`")
        found = OPERATORS[name[2:]](*values, **{str(word.arg): self.value(word.value) for word in node.keywords})
        self.size_sources += [found] * (name[2:] == BIND_SIZE)
        return found if isinstance(found, tuple) else (found,)

    def statement(self, node: ast.stmt) -> None:
        wanted = None
        match node:
            case ast.FunctionDef(name) if any(dotted(mark) == "R.function" for mark in node.decorator_list):
                self.names[name] = read(node)
                return
            case ast.FunctionDef(name):
                self.callees[name] = read_func(node)
                return
            case ast.Expr(ast.Call(args=[notes]) as attribute) if dotted(attribute) == "R.func_attr":
                self.labels = dict(plain(notes))
                return
            case ast.AnnAssign(ast.Name(name), annotation, ast.Call() as value):
                wanted, names = self.declared(name, annotation, node), [name]
            case ast.Assign([target], ast.Call() as value):
                names = [dotted(part) for part in (target.elts if isinstance(target, ast.Tuple) else [target])]
            case _:
                raise fail(
                    node, "a graph holds only sizes, funcs, regions, constants and calls, and ends with `return`"
                )
        results = self.results(value, wanted)
        if len(results) != len(names) or (wanted is not None and repr(wanted) != repr(results[0])):
            raise fail(node, f"this call gives {list(results)}")
        for name, result in zip(names, results, strict=True):
            result.name = result.name if result in self.named else name
            self.named.add(result)
            self.names[name] = result

    def size(self, node: ast.stmt) -> bool:
        """Whether a statement declares a size, which is then in scope."""
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(args=[]) as value) if dotted(value) == "T.int64":
                limits = {key: self.scope.constant(v, int) for key, v in arguments(value, "", "bound least").items()}
                self.scope.scalars[name] = Var(name, bound=DEFAULT_BOUND).but(**limits)
                return True
        return False

    def graph(self, definition: ast.FunctionDef, inputs: list[Any], returned: Any) -> Graph:
        """The graph, from the values of the parameters and of the last statement."""
        outputs: list[Any] = list(returned) if isinstance(returned, tuple) else [returned]
        if not all(isinstance(output, Tensor) for output in outputs):
            raise InvalidProgram("a graph ends by returning tensors")
        sides = {"inputs": inputs, "outputs": outputs}
        names = [list(map(str, self.labels.get(side, [t.name for t in sides[side]]))) for side in sides]
        if list(map(len, names)) != [len(inputs), len(outputs)]:
            raise fail(definition, "R.func_attr must give one name for each input and each output")
        # Sizes in a text do not lead to the calls that bind them, so those count as outputs until `trace` links them.
        graph = freeze(definition.name, inputs, [*self.size_sources, *outputs], names[0], names[1])
        pairs = list(map(str, self.labels.get(ALIASES, ())))
        aliases = tuple(zip(pairs[::2], pairs[1::2], strict=True))
        graph = graph.but(outputs=graph.outputs[len(self.size_sources) :], aliases=aliases).validated()
        return graph.like(*trace(graph)) if self.size_sources else graph

    def suite(self, body: list[ast.stmt]) -> None:
        for node in body:
            with _at(node):
                self.statement(node)

    def read(self, definition: ast.FunctionDef) -> Graph:
        *body, last = definition.body
        with _at(definition):
            body = [node for node in body if not self.size(node)]
            params = {param.arg: self.declared(param.arg, param.annotation, param) for param in definition.args.args}
            if len(params) < len(definition.args.args):
                raise InvalidProgram("each parameter needs a name of its own")
        self.names |= params
        self.named |= set(leaves([*params.values()], Tensor))
        self.suite(body)
        with _at(last):
            returned = self.value(last.value) if isinstance(last, ast.Return) and last.value else None
            return self.graph(definition, [*params.values()], returned)


@contextmanager
def _at(node: ast.AST) -> Iterator[None]:
    """Put at `node` whatever an operator raises for bad arguments."""
    try:
        yield
    except ParseError:
        raise
    except (InvalidProgram, TypeError, ValueError, AttributeError, LookupError, ArithmeticError) as error:
        raise fail(node, str(error)) from None


def read(definition: ast.FunctionDef) -> Graph:
    """The graph that an `@R.function` defines."""
    return Reader().read(definition)

"""A user's call of a primitive: reads its arguments by their types, and writes it back for a trace or a refusal."""

from __future__ import annotations

import inspect
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from random import Random
from types import GenericAlias, NoneType, UnionType
from typing import Union, get_args, get_origin

import numpy as np

from refcomp.analysis.dependence import Conflict
from refcomp.schedule.handles import Handle, Handles, Sample
from refcomp.schedule.primitive import Edit, Location, Place, Primitive, Refusal
from refcomp.spec.affine import simplify
from refcomp.spec.dtypes import INDEX
from refcomp.spec.expr import Buffer, Const, Expr, Op, Var, const, substitute
from refcomp.spec.instructions import lookup
from refcomp.spec.ir import Block, Call, For, Func, Instruction, Stmt, Store, statements
from refcomp.spec.limits import MAX_RANK
from refcomp.spec.node import Node, walk
from refcomp.spec.scalar import Scalar
from refcomp.support.errors import InvalidProgram

_REMEDY = "Give a function that returns a tuple of its indices and integers, combined by +, -, *, // and %."


class IndexMap:
    """The function is called once, on variables, when a primitive says how many indices there are."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        self.inputs: tuple[Var, ...] = ()
        self.outputs: tuple[Expr, ...] = ()

    def __call__(self, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        if len(indices) != len(self.inputs) or not self.outputs:
            self._expand(len(indices))
        return substitute(self.outputs, dict(zip(self.inputs, indices, strict=True)))

    def _expand(self, rank: int) -> None:
        try:
            params = inspect.signature(self.function).parameters.values()
            names = [param.name for param in params if param.kind is param.POSITIONAL_OR_KEYWORD]
            # The trace prints the map with the user's own names, where there is one for each index.
            names = names if len(names) == rank else [f"i{at}" for at in range(rank)]
            self.inputs = tuple(map(Var, names))
            last = [param.name for param in params if param.kind is param.KEYWORD_ONLY and param.default is param.empty]
            at = max(rank - len(last), 0)  # in `lambda *rows, column`, the names after the star take the last indices
            result = self.function(*self.inputs[:at], **dict(zip(last, self.inputs[at:], strict=True)))
            results = result if isinstance(result, tuple | list) else (result,)
            self.outputs = tuple(const(int(each)) if isinstance(each, Integral) else each for each in results)
        except (TypeError, ValueError, LookupError, ArithmeticError, InvalidProgram) as error:
            raise Refusal(f"The index map fails on {rank} indices: {error}.", _REMEDY) from None
        if len(self.outputs) > MAX_RANK:
            raise Refusal(f"The index map gives more than {MAX_RANK} indices.", _REMEDY)
        for output in self.outputs:
            if not isinstance(output, Expr) or not all(map(self._allowed, walk(output))):
                raise Refusal(f"The index map gives {output}.", _REMEDY)

    def _allowed(self, node: Node) -> bool:
        """Whether a node is index arithmetic that the proofs can reason about."""
        if isinstance(node, Op) and node.name in ("floordiv", "floormod"):
            return isinstance(node.args[1], Const) and node.args[1].value > 0
        if isinstance(node, Op):
            return node.name in ("add", "sub", "mul", "neg")
        return node in self.inputs or (isinstance(node, Const) and node.dtype is INDEX)

    def __repr__(self) -> str:
        outputs = ", ".join(map(str, self.outputs)) + "," * (len(self.outputs) == 1)
        return f"lambda {', '.join(var.name for var in self.inputs)}: ({outputs})"


_WORDS: dict[object, str] = {For: "a loop", Block: "a block", Func: "the root", NoneType: "None", object: "those"}
_WORDS |= {IndexMap: "a function", Instruction: "an instruction"}


class _Unfit(Exception):
    """An argument is not of its parameter's type."""


class Invocation:
    """One call of a primitive on a func, with the arguments as the user gave them."""

    def __init__(self, primitive: Primitive, func: Func, args: Sequence[object], named: Mapping[str, object]) -> None:
        self.primitive, self.func, self.args, self.named = primitive, func, args, named
        self.given: dict[str, object] = {}
        self.values: dict[str, object] = {}
        """What has been read from `given`, by parameter. A handle or a name is then its loop or block."""

    def apply(self, handles: Handles, random: Random) -> Edit:
        """Read the arguments, and make the edit."""
        signature = self.primitive.signature
        hidden = {"func": self.func, "random": random} if "random" in signature.parameters else {"func": self.func}
        try:
            bound = signature.bind(*hidden.values(), *self.args, **self.named)
        except TypeError as error:
            usage = f"Call {self.primitive.name}({', '.join(list(signature.parameters)[len(hidden) :])})."
            raise Refusal(f"The call has the wrong arguments: {error}.", usage) from None
        self.given = {name: value for name, value in bound.arguments.items() if name not in hidden}
        self.values = {name: self._argument(name, handles) for name in self.given}
        bound.arguments.update(self.values)
        return self.primitive(*bound.args, **bound.kwargs)

    def _argument(self, name: str, handles: Handles) -> object:
        param, hint = self.primitive.signature.parameters[name], self.primitive.types[name]
        hint = GenericAlias(tuple, (hint, ...)) if param.kind is param.VAR_POSITIONAL else hint
        try:
            return self._read(self.given[name], hint, handles)
        except (_Unfit, RecursionError):
            raise Refusal(f"{name} is {reprlib.repr(self.given[name])}.", f"Give {_wording(hint)}.") from None

    def _read(self, value: object, hint: object, handles: Handles) -> object:
        """`value` as the type `hint`."""
        options = get_args(hint) if get_origin(hint) in (UnionType, Union) else (hint,)
        if (kinds := [kind for kind in get_args(Place) if kind in options]) and isinstance(value, Handle | str):
            if (place := handles.resolve(self.func, value, kinds)) is None:
                raise _Unfit
            return place
        # Code written for TVM passes a loop's extent as a factor, and a buffer for its name.
        value = simplify(value.expr, {}) if isinstance(value, Scalar) else value
        value = value.name if isinstance(value, Buffer) else value.value if isinstance(value, Const) else value
        value = list(value.items()) if isinstance(value, Mapping) else value  # an annotation holds a dict as its pairs
        for option in options:
            kind, items = get_origin(option) or option, get_args(option)
            if kind in (list, tuple) and isinstance(value, list | tuple):
                hints = list(items) if kind is tuple and ... not in items else [items[0]] * len(value)
                if len(hints) == len(value):
                    hints = [hint if item is object else item for item in hints]  # a type that holds itself
                    found = [self._read(*pair, handles) for pair in zip(value, hints, strict=True)]
                    return found if kind is list else tuple(found)
            elif kind in (object, NoneType, bool, str, Instruction) and isinstance(value, kind):
                return value
            elif kind is int and isinstance(value, Integral) and not isinstance(value, bool) and _fits(value, 63):
                return int(value)
            elif kind is float and isinstance(value, Real) and (not isinstance(value, int) or _fits(value, 1000)):
                return int(value) if isinstance(value, Integral) else float(value)
            elif kind is IndexMap and callable(value):
                return IndexMap(value)
            elif kind is Instruction and isinstance(value, str):
                try:
                    return lookup(value)
                except InvalidProgram as error:
                    raise Refusal(f"There is an {error}.", "Give the name of an instruction that exists.") from None
        if bool in options and np.isscalar(value) and value in (0, 1):
            return bool(value)
        raise _Unfit

    def written(self, label: Callable[[Place | Sample], str]) -> tuple[tuple[str, ...], dict[str, str]]:
        """The arguments as Python text, by position and by name, the way that TVM's traces have them."""
        args, named = list[str](), dict[str, str]()
        for name, value in self.values.items():
            param, text = self.primitive.signature.parameters[name], _text(self.given[name], value, label)
            if param.kind is param.VAR_POSITIONAL:
                args.append(text.strip("(,)"))
            elif not named and param.default is param.empty and name != "factors":
                args.append(text)
            else:
                named[name] = text
        return tuple(args), named

    def explain(self, refusal: Refusal) -> str:
        """The message for a refusal: the step and its rule, the place, the witness and the remedy."""
        flat = [x for value in self.values.values() for x in (value if isinstance(value, list | tuple) else [value])]
        subjects = list(dict.fromkeys(each for each in flat if isinstance(each, For | Block)))[:3]
        leaves: Sequence[Stmt] = [stmt for stmt in statements(subjects[:1]) if isinstance(stmt, Store | Call)][-1:]
        if isinstance(refusal.witness, Conflict):
            leaves = list(dict.fromkeys(access.stmt for access in (refusal.witness.first, refusal.witness.second)))
        shown = ", ".join("..." if callable(x) else reprlib.repr(x) for x in (*self.args, *self.named.values()))
        place = [f"    {_first_line(stmt)}" for stmt in subjects] + [f"        {_first_line(stmt)}" for stmt in leaves]
        lines = [f"{self.primitive.name}({shown}) needs {refusal.wants} (rule {refusal.rule})"]
        lines += [x if len(x) <= 120 else f"{x[:117]}..." for x in place or [f"    def {self.func.name}(...):"]]
        return "\n".join([*lines, f"  {str(refusal.witness).splitlines()[0][:400]}", f"  {refusal.remedy}"])


def _fits(value: Integral | int, bits: int) -> bool:
    return int(value).bit_length() <= bits


def _wording(hint: object) -> str:
    """A type, for a person to read."""
    kind, items = get_origin(hint), [_wording(item) for item in get_args(hint) if item not in (Location, ...)]
    if kind in (UnionType, Union):
        return " or ".join(items)
    return f"a {kind.__name__} of {', '.join(items)}" if kind else _WORDS.get(hint) or getattr(hint, "__name__", "")


def _text(given: object, value: object, label: Callable[[Place | Sample], str]) -> str:
    """An argument in Python's syntax, from what the user gave and what was read from it."""
    if isinstance(given, Sample):
        return label(given)
    if isinstance(value, Place):
        return label(value)
    if isinstance(value, list | tuple) and isinstance(given, list | tuple):
        items = ", ".join(_text(*pair, label) for pair in zip(given, value, strict=True))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if callable(value) and not isinstance(value, IndexMap):  # a step that takes any object ignores it
        return "None"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return repr(value.name if isinstance(value, Instruction) else value)


def _first_line(stmt: Stmt) -> str:
    """A statement's heading. Its body is dropped first, since printing a large one is slow."""
    bare = stmt.but(body=()) if isinstance(stmt, For) else Block(stmt.name, (), ()) if isinstance(stmt, Block) else stmt
    return str(bare).splitlines()[0]

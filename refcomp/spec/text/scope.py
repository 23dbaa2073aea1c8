"""What the names of TVMScript mean at one place, and the kinds of thing that an expression may be asked to be."""

from __future__ import annotations

import ast
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeAlias, TypeVar

from refcomp.spec.dtypes import BOOL, F32, INDEX, DType, as_dtype
from refcomp.spec.expr import Const, Expr, Load, Var, const
from refcomp.spec.identifiers import claim, identifier
from refcomp.spec.ir import Func
from refcomp.spec.limits import MAX_EXPANSION, MAX_ITEMS, MAX_RANK
from refcomp.spec.text.source import api, dotted, fail, items, limited, placing
from refcomp.spec.text.values import (
    Named,
    Narrow,
    Value,
    held,
    truth,
    type_of,
)
from refcomp.spec.text.views import Pointer, View
from refcomp.support.errors import InvalidProgram

DTYPES = {dtype.value: dtype for dtype in DType}
T = TypeVar("T")
M = TypeVar("M", bound="Meaning")

Meaning: TypeAlias = "Value | str | View | Pointer | Callee | tuple[Meaning, ...] | dict[str, Meaning] | None"
"""Whatever a name or an expression may stand for. A module is a dict of its funcs."""


@dataclass(frozen=True)
class Helper:
    """A macro or a plain function, with the scope that it was defined in."""

    definition: ast.FunctionDef
    scope: Scope


@dataclass(frozen=True, eq=False)
class Callee:
    """Something to call. It is read only then, since it may be defined later."""

    resolve: Callable[[], Func | Helper]


class Effects:
    """Takes the calls that add statements before the one that they stand in. Outside a func there can be none."""

    count = 0
    """How many statements there are so far."""
    _spent = 0

    def call(self, callee: Callee | None, node: ast.Call, scope: Scope) -> Meaning:
        """The result of a `callee`, or else of an intrinsic with an effect."""
        raise fail(node, f"refcomp has no function `{dotted(node) or '...'}`")

    def spend(self, work: ast.AST | int) -> None:
        """Count text that is read once more, or the items of a long tuple, against the limit on expansion."""
        self._spent += work if isinstance(work, int) else sum(1 for _ in ast.walk(work))
        if self._spent > MAX_EXPANSION:
            raise InvalidProgram(f"the calls and tuples here expand to more than {MAX_EXPANSION:,} nodes")


def named(value: Meaning) -> Meaning:
    """What a name stands for after an assignment within a func, where TVM gives a number a type."""
    return const(value, F32) if type(value) is float else Named(value) if type(value) is int else value


def split_lanes(name: str) -> tuple[str, int]:
    """The parts of a dtype's name, as "float32" and 4 of "float32x4"."""
    found = re.fullmatch(r"(\w+)x([1-9]\d{0,3})", name)
    return (found[1], int(found[2])) if found else (name, 1)


def small(parts: Iterable[Meaning]) -> tuple[Meaning, ...]:
    """Names let a few lines double a tuple again and again."""
    pending = [(whole := tuple(parts), 1)]
    for part, depth in pending:
        pending += [(item, depth + 1) for item in part if isinstance(item, tuple)]
        if len(pending) > 256 or depth > 8 or len(part) > MAX_ITEMS:
            raise InvalidProgram(f"a tuple holds at most {MAX_ITEMS:,} items and 256 others, nested at most 8 deep")
    return whole


def unpacked(target: ast.expr, whole: Meaning) -> list[tuple[ast.expr, Meaning]]:
    """The single targets of an assignment such as `a, (b, *c) = whole`, each with its part."""
    if not isinstance(target, ast.Tuple | ast.List):
        return [(target, whole)]
    if not isinstance(whole, tuple):
        raise fail(target, "expected 1 name")
    parts = list(whole)
    for at, each in enumerate(target.elts):
        if isinstance(each, ast.Starred) and (end := at + len(parts) - len(target.elts) + 1) >= at:
            parts[at:end] = [tuple(parts[at:end])]
    if len(parts) != len(target.elts):
        raise fail(target, f"expected {len(whole)} name{'s' * (len(whole) != 1)}")
    singles = [each.value if isinstance(each, ast.Starred) else each for each in target.elts]
    return [pair for each, part in zip(singles, parts, strict=True) for pair in unpacked(each, part)]


def name_of(target: ast.expr) -> str:
    """The name that a statement defines."""
    if not isinstance(target, ast.Name):
        raise fail(target, "expected 1 name")
    return target.id


@dataclass(frozen=True)
class Scope(ABC):
    """What names mean at one place. Buffers have names apart from the rest, as a subscript tells which is meant."""

    scalars: dict[str, Meaning] = field(default_factory=dict)
    buffers: dict[str, View] = field(default_factory=dict)
    cells: dict[str, Load] = field(default_factory=dict)
    """The scalars and vectors that can be assigned, each held in a buffer."""
    ranges: dict[Expr, tuple[Expr, Expr]] = field(default_factory=dict)
    """Where each loop starts and stops, by its value."""
    live: set[str] = field(default_factory=set)
    """The names that the variables in scope have in the IR."""
    visible: set[str] = field(default_factory=set)
    """The same for buffers."""
    effects: Effects = field(default_factory=Effects)

    def nested(self) -> Scope:
        """A scope within this one."""
        return replace(self, **{name: table.copy() for name, table in vars(self).items() if name != "effects"})

    def lending(self, names: Scope) -> Scope:
        """A scope at this place in the IR, in which the text's names mean what they do in another."""
        return replace(self, scalars=names.scalars.copy(), buffers=names.buffers.copy(), cells=names.cells.copy())

    def variable(self, name: str, dtype: DType = INDEX) -> Var:
        """A new variable, renamed if it would shadow another."""
        return Var(claim(identifier(name), self.live), dtype)

    def define(self, name: str, meaning: Meaning) -> None:
        """Give a name a meaning."""
        if isinstance(meaning, View):
            self.buffers[name] = meaning
        else:
            self.scalars[name] = meaning
            self.cells.pop(name, None)

    def assign(self, target: ast.expr, meaning: Meaning) -> None:
        """The same for the names of an assignment's target."""
        for each, part in unpacked(target, meaning):
            self.define(name_of(each), part)

    def anything(self, node: ast.expr) -> Meaning:
        """What an expression stands for."""
        with placing(node):
            found = self._read(node)
            if isinstance(found, tuple) and len(found) > MAX_RANK:
                self.effects.spend(len(found))
        return checked(found, node)

    def value(self, node: ast.expr) -> Value:
        """A scalar or a vector."""
        return self.as_value(self.anything(node), node)

    @staticmethod
    def as_value(found: Meaning, node: ast.expr) -> Value:
        """What `node` was read as, which must be a scalar or a vector."""
        if not isinstance(found, Value):
            raise fail(node, f"`{dotted(node)}` needs indices" if isinstance(found, View) else "expected a scalar")
        return found

    def sequence(self, node: ast.expr) -> tuple[Meaning, ...]:
        """A tuple, a list or a constant range."""
        if not isinstance(found := self.anything(node), tuple):
            raise fail(node, "expected a tuple")
        return found

    def each(self, nodes: Iterable[ast.expr]) -> tuple[Meaning, ...]:
        """Some items or arguments, with those under a star spread out."""
        parts = (self.sequence(x.value) if isinstance(x, ast.Starred) else [self.anything(x)] for x in nodes)
        return small(item for part in parts for item in part)

    def constant(self, node: ast.expr, kind: type[T]) -> T:
        """A string, integer or bool that is known now."""
        found = self.anything(node)
        found = found.value if isinstance(found, Const) else int(found) if isinstance(found, Named) else found
        if type(found) is not kind:
            raise fail(node, f"expected a constant of type {kind.__name__}")
        return found

    def option(self, given: Mapping[str, ast.expr], name: str, default: T) -> T:
        """A constant among a call's arguments, or a default of the same type."""
        return self.constant(given[name], type(default)) if name in given else default

    def vector_type(self, node: ast.expr) -> tuple[DType, int]:
        """A type, written `"int32"` or `T.int32x4`, and its lanes."""
        if api(node) == "boolean":
            return BOOL, 1
        spelled = isinstance(node, ast.Attribute) and split_lanes(api(node))[0] in DTYPES
        name, lanes = split_lanes(api(node) if spelled else self.constant(node, str))
        with placing(node):
            return as_dtype(name), lanes

    def dtype(self, node: ast.expr) -> DType:
        """The type of a scalar."""
        dtype, lanes = self.vector_type(node)
        if lanes > 1:
            raise fail(node, "expected the type of a scalar; a buffer can hold vectors")
        return dtype

    def integer(self, node: ast.expr) -> Value:
        """A scalar that can be an index."""
        return self._as_integer(self.anything(node), node)

    def _as_integer(self, meaning: Meaning, node: ast.expr) -> Value:
        if not type_of(found := self.as_value(meaning, node)).is_int:
            raise fail(node, f"expected an integer, but this is {type_of(found)}")
        return found

    def condition(self, node: ast.expr) -> Expr | bool:
        """A condition, as a bool if it is Python's own."""
        found = self.anything(node)
        return truth(found) if isinstance(found, Expr | Narrow) else bool(found)

    def view(self, node: ast.expr) -> View:
        """A buffer."""
        if isinstance(node, ast.Name):
            if node.id not in self.buffers:
                raise fail(node, f"`{node.id}` is not a buffer")
            return self.buffers[node.id]
        if not isinstance(found := self.anything(node), View):
            raise fail(node, "expected a buffer")
        return found

    def pointer(self, node: ast.expr) -> Pointer:
        """An address."""
        if not isinstance(found := self.anything(node), Pointer):
            raise fail(node, "expected an address, such as A.data or T.address_of(A[i])")
        return found

    def subscripts(self, base: ast.expr, at: ast.expr, view: View | None = None) -> tuple[View, list[Value | slice]]:
        """The parts of `A[i, j : j + 4]`. A tuple gives several indices."""
        view, parts = view or self.view(base), list[Value | slice]()
        for part in items(at):
            if isinstance(part, ast.Slice):
                parts.append(slice(*(end and self.integer(end) for end in (part.lower, part.upper, part.step))))
            else:
                found = self.anything(part.value if isinstance(part, ast.Starred) else part)
                parts += [self._as_integer(x, part) for x in (found if isinstance(found, tuple) else [found])]
        if len(parts) != view.rank:
            raise fail(base, f"`{dotted(base)}` has rank {view.rank}, but {len(parts)} indices are given")
        return view, parts

    def element(self, node: ast.expr) -> Load:
        """An element of a buffer, with any view resolved."""
        if not isinstance(node, ast.Subscript):
            raise fail(node, "expected an element of a buffer, such as A[i, j]")
        view, parts = self.subscripts(node.value, node.slice)
        if view.pun:
            raise fail(node, "a view in another dtype can only be loaded from and stored to")
        return limited(node, view.load(parts))

    @contextmanager
    def without_effects(self, node: ast.AST) -> Iterator[None]:
        """Around what may be evaluated no times or many, and so cannot have statements put before it."""
        before = self.effects.count
        yield
        if self.effects.count != before:
            raise fail(node, "a call that runs statements cannot stand here; give its result a name first")

    @abstractmethod
    def _read(self, node: ast.expr) -> Meaning:
        """`anything`, before its limits are checked."""


def checked(found: M, node: ast.expr) -> M:
    """What `node` was read as, unless that is past a limit."""
    if isinstance(found, Expr | Narrow | Pointer):
        limited(node, found.element if isinstance(found, Pointer) else held(found))
    if isinstance(found, int) and found.bit_length() > 128:
        raise fail(node, "this integer is too large for any dtype")
    return found

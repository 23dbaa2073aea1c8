"""Runs an operator's definition once for each kind of call in a build, and copies its tensors for each call.

A build traces its graph four times or more, and a model repeats its layers. A definition sees only its arguments'
types and the values of constant numbers, so calls that agree on those make the same stages. A copy's loops are built
when they are first read, which in most traces is never.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from types import NoneType
from typing import NoReturn, TypeVar, cast

from refcomp.spec.dtypes import DType
from refcomp.spec.expr import Expr, Var, variables
from refcomp.spec.graph import leaves, mapped
from refcomp.spec.ir import Body
from refcomp.spec.names import rebind
from refcomp.spec.node import Node, derived, walk
from refcomp.spec.scalar import Local, Scalar
from refcomp.spec.tensor import Origin, Stage, Tensor, deferred

T = TypeVar("T")


class _Unique(Exception):
    """A call has a region, a function or a size from the data, or looks at a weight, and so is like no other."""


class _Unseen:
    """The contents of a weight. Hardly any definition looks at those, so layers of one shape are of one kind."""

    @property
    def array(self) -> NoReturn:
        raise _Unique


_UNSEEN = _Unseen()


def _shown(x: Tensor) -> object:
    return _UNSEEN if x.constant and not x.is_number else x.constant


def _formulas(exprs: tuple[Expr, ...]) -> tuple[Expr, ...]:
    if any(type(var) is not Var for var in variables(exprs)):
        raise _Unique
    return exprs


def _kind(value: object, tensors: dict[Tensor, int]) -> object:
    """All that a definition can see of an argument. `tensors` numbers them, to tell `x + x` from `x + y`."""
    if isinstance(value, Tensor):
        place = tensors.setdefault(value, len(tensors))
        return type(value), place, _formulas(value.buffer.shape), value.dtype, _shown(value), value.varies
    if type(value) is tuple:
        return tuple([_kind(part, tensors) for part in value])
    if isinstance(value, Scalar):
        return type(value), _formulas((value.expr,))
    if type(value) in (int, bool, str, DType, NoneType) or (type(value) is float and value == value):
        return type(value), value.hex() if isinstance(value, float) else value
    raise _Unique


class _Template:
    """The tensors that a call made from `given`. Callers get only copies of them."""

    def __init__(self, given: Sequence[Tensor], result: object) -> None:
        self.given, self.result, found = given, result, dict[Tensor, None]()
        pending = leaves(result, Tensor)
        while pending:
            if (x := pending.pop()) not in found and x not in given:
                if not (x.stage or x.constant):
                    raise _Unique
                found[x] = None
                pending += [y for step in (*x.origins, x.stage) if step for y in (*step.inputs, *step.outputs)]
        self.made = sorted(found, key=lambda x: x.serial)

    def applied(self, given: Sequence[Tensor]) -> object:
        """The result of the same call on other tensors."""
        new = dict(zip(self.given, given, strict=True)) | {x: copy(x) for x in self.made}

        def moved(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
            return tuple([new[x] for x in tensors])

        stages, origins = dict[Stage, Stage](), dict[Origin, Origin]()
        for x in moved(self.made):
            if (old := x.stage) and old not in stages:
                build = partial(_moved_body, old, new)
                stages[old] = deferred(moved(old.inputs), moved(old.outputs), build, old)
            for call in x.origins:
                if call not in origins:
                    arguments = mapped(call.arguments, Tensor, new.__getitem__)
                    origins[call] = Origin(call.callee, arguments, moved(call.inputs), moved(call.outputs))
            x.stage, x.origins = old and stages[old], [origins[call] for call in x.origins]
        return mapped(self.result, Tensor, new.__getitem__)


@derived
def _locals(stmt: Node) -> list[Local]:
    return [var for node in walk(stmt) if isinstance(var := vars(node).get("var"), Local)]


def _moved_body(stage: Stage, new: Mapping[Tensor, Tensor]) -> Body:
    """A stage's statements on other tensors, with variables of their own."""
    names: dict[Node, Node] = {x.buffer: new[x].buffer for x in (*stage.inputs, *stage.outputs)}
    names |= {var: Local(var.name, var.dtype) for stmt in stage.body for var in _locals(stmt)}
    return rebind(stage.body, names)


@dataclass
class _Memo:
    templates: dict[object, _Template | None] = field(default_factory=dict)
    unique_calls: int = 0


_MEMO: ContextVar[_Memo | None] = ContextVar("operators", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Around a build. The templates go when it ends."""
    token = _MEMO.set(_MEMO.get() or _Memo())
    try:
        yield
    finally:
        _MEMO.reset(token)


def remembered(define: Callable[..., T], arguments: tuple[object, ...]) -> T:
    """`define(*arguments)`, or a copy of what an earlier call of its kind gave."""
    if (memo := _MEMO.get()) is None:
        return define(*arguments)
    try:
        key = define, _kind(arguments, tensors := dict[Tensor, int]())
    except _Unique:
        memo.unique_calls += 1
        return define(*arguments)
    if key not in memo.templates:
        memo.templates[key] = _template(define, arguments, list(tensors), memo)
    if (template := memo.templates[key]) is None:
        memo.unique_calls += 1  # a definition that makes such a call is unique too
        return define(*arguments)
    return cast(T, template.applied(list(tensors)))


def _template(
    define: Callable[..., object], arguments: tuple[object, ...], given: Sequence[Tensor], memo: _Memo
) -> _Template | None:
    """Run a definition on stand-ins. The tensors themselves would keep all that comes before them, in every trace."""
    stand_ins, before = {x: copy(x) for x in given}, memo.unique_calls
    for x in stand_ins.values():
        x.stage, x.origins, x.constant = None, [], _shown(x)
    with suppress(_Unique):
        result = define(*mapped(arguments, Tensor, stand_ins.__getitem__))
        return _Template(list(stand_ins.values()), result) if memo.unique_calls == before else None
    return None

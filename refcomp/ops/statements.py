"""Writes an operator's stage as loops and assignments, where no formula gives each element on its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from refcomp.ops.base import Shape
from refcomp.spec.dtypes import DType
from refcomp.spec.expr import Buffer, Load
from refcomp.spec.ir import Alloc, Assert, Body, For, If, Let, Stmt, Store, While
from refcomp.spec.scalar import Dim, Local, Scalar, as_expr
from refcomp.spec.tensor import Tensor, define


class _Register(Buffer):
    """A variable's elements. It equals only itself, whatever its name."""


class Code:
    """Statements in the order in which they are added. A `let` or a `variable` lasts to the end of its `with`."""

    def __init__(self) -> None:
        self._lines: list[Stmt | Callable[[Body], Stmt]] = []

    def _body(self) -> Body:
        body: Body = ()
        for line in reversed(self._lines):
            body = (line, *body) if isinstance(line, Stmt) else (line(body),)
        return body

    @contextmanager
    def _within(self, statement: Callable[[Body], Stmt]) -> Iterator[None]:
        outer, self._lines = self._lines, []
        yield
        self._lines = [*outer, statement(self._body())]

    def let(self, value: Scalar, name: str = "value") -> Scalar:
        """`value` as it is now."""
        var = Local(name, value.dtype)
        self._lines.append(partial(Let, var, value.expr))
        return Scalar(var)

    def variable(self, start: Scalar, name: str) -> Scalar:
        """A scalar that `set` can change."""
        register = _Register(name, (), start.dtype, "local")
        self._lines.append(partial(Alloc, register))
        self.set(variable := Scalar(register[()]), start)
        return variable

    def array(self, shape: Shape, dtype: DType, name: str, scope: str = "local") -> Tensor:
        """Scratch that lasts as a `variable` does. If it is "shared", a GPU gives the loops around it to blocks."""
        array = Tensor(tuple(shape), dtype, name)
        vars(array)["buffer"] = _Register(name, array.buffer.shape, dtype, scope)
        self._lines.append(partial(Alloc, array.buffer))
        return array

    def require(self, condition: Scalar, message: str) -> None:
        """Trap unless a condition holds."""
        self._lines.append(Assert(condition.expr, message))

    def set(self, target: Scalar, value: Scalar | float) -> None:
        """Assign to a variable, or to an element of one of the stage's results."""
        place = target.expr
        assert isinstance(place, Load)
        self._lines.append(Store(place.buffer, place.indices, as_expr(value, target.dtype)))

    def extend(self, body: Body) -> None:
        """Add the statements of another stage."""
        self._lines += body

    @contextmanager
    def loop(self, extent: Dim, name: str) -> Iterator[Scalar]:
        var = Local(name)
        with self._within(partial(For, var, as_expr(extent))):
            yield Scalar(var)

    @contextmanager
    def each(self, shape: Shape) -> Iterator[tuple[Scalar, ...]]:
        """Loops over the indices of a shape, in row-major order."""
        with ExitStack() as loops:
            yield tuple(loops.enter_context(self.loop(n, f"i{axis}")) for axis, n in enumerate(shape))

    def when(self, condition: Scalar) -> AbstractContextManager[None]:
        return self._within(partial(If, condition.expr))

    def during(self, condition: Scalar) -> AbstractContextManager[None]:
        """A `while` loop."""
        return self._within(partial(While, condition.expr))

    def define(self, outputs: Sequence[Tensor], start: Body = ()) -> Tensor:
        """Make `start` and then the statements the stage that computes `outputs`. Returns the first."""
        define(outputs, start + self._body())
        return outputs[0]

"""Control flow, and sizes that come from the data. A graph that an operator takes as an argument is a *region*.

`cond`, `while_loop`, `scan` and `data_size` make these calls from Python functions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from refcomp.ops.base import operator, require
from refcomp.ops.loops import scatter_nd
from refcomp.ops.movement import extents, full, gather, reshape
from refcomp.spec.dtypes import BOOL, INDEX
from refcomp.spec.expr import Buffer, Var, variables
from refcomp.spec.graph import Graph, freeze, needs, outermost, trace
from refcomp.spec.identifiers import Names, identifier
from refcomp.spec.scalar import Dim, Scalar, as_shape
from refcomp.spec.tensor import DataSize, Tensor, constant, in_order
from refcomp.support.errors import InvalidProgram

Body = Callable[..., object]
"""A function of tensors that gives a tensor, or a list of them."""


def _types(items: Sequence[Tensor | Buffer]) -> list[str]:
    return [repr(x if isinstance(x, Tensor) else Tensor.like(x)) for x in items]


def _is_scalar(x: Tensor, dtype: object) -> bool:
    return x.dtype is dtype and not x.shape


def _require_known_shapes(region: Graph) -> None:
    known = variables([extent for y in region.outputs for extent in y.shape]) <= set(region.sizes)
    require(known and region.outputs, "region.2", "a region needs results, of shapes that are known before it runs")


def _results(region: Graph, given: Sequence[Tensor], name: str) -> tuple[Tensor, ...]:
    """New tensors of the types that a region gives."""
    fits = isinstance(region, Graph) and not region.aliases and _types(region.inputs) == _types(given)
    require(fits, "region.1", f"a region must be a graph, without aliases, whose inputs are like {list(given)}")
    _require_known_shapes(region)
    return tuple(Tensor.like(y, name) for y in region.outputs)


@operator
def branch(condition: Tensor, then: Graph, otherwise: Graph, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The results of `then` on the operands if a scalar bool is true, and else those of `otherwise`. Only one runs."""
    require(_is_scalar(condition, BOOL), "branch.1", f"the condition must be one bool, not {condition}")
    results, others = (_results(region, operands, "branch") for region in (then, otherwise))
    require(_types(results) == _types(others), "branch.2", f"one side gives {list(results)}, the other {list(others)}")
    return results


@operator
def loop(states: Sequence[Tensor], body: Graph, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The states once the first, a scalar bool, is false. Until then `body(*states, *operands)` replaces them."""
    require(states and _is_scalar(states[0], BOOL), "loop.1", f"the first state must be one bool: {list(states)}")
    results = _results(body, [*states, *operands], "loop")
    require(_types(results) == _types(states), "loop.2", f"the body turns {list(states)} into {list(results)}")
    return results


@operator
def bind_size(count: Tensor, size: Scalar) -> Tensor:
    """`count` itself, a scalar int64. From here on the size parameter has its value. One out of range traps."""
    fits = _is_scalar(count, INDEX) and isinstance(size, Scalar) and isinstance(size.expr, Var) and size.expr.is_size
    require(fits, "bind_size.1", f"it takes one int64 and a size parameter of several values, not {count} and {size}")
    result = Tensor((), INDEX, "bind_size")
    if isinstance(size.expr, DataSize):
        vars(size.expr)["source"] = result
    return result


def data_size(count: Tensor, bound: int, name: str = "count") -> Scalar:
    """An extent that is known only as the graph runs: the one integer in `count`, from 0 to `bound`."""
    if not isinstance(count, Tensor) or not count.dtype.is_int or type(bound) is not int or not 0 < bound < 2**63:
        raise InvalidProgram("data_size takes a tensor of one integer, and a bound from 1 to 2^63 - 1")
    size = Scalar(DataSize(identifier(str(name)), bound=bound))
    bind_size(reshape(count.astype(INDEX), ()), size)
    return size


def _listed(tensors: object) -> list[Tensor]:
    listed = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
    if not all(isinstance(x, Tensor) for x in listed):
        raise InvalidProgram(f"control flow takes and gives a tensor or a list of them, not {tensors!r:.80}")
    return [x for x in listed if isinstance(x, Tensor)]


def regions(bodies: dict[str, Body], likes: Sequence[Tensor] = ()) -> tuple[list[Graph], list[Tensor]]:
    """Closure conversion: a region for each function, by name, and the outer tensors that any of them reads.

    A region's inputs are like `likes`, and then those captures. Work on constants alone is repeated in the region
    and not captured, so that its kernels still get to fold and pack their weights.
    """
    if not all(map(callable, bodies.values())):
        raise InvalidProgram("the bodies of control flow must be functions of tensors")
    start = constant(0).serial
    params = [Tensor(x.shape, x.dtype, "state") for x in likes]
    outputs = [_listed(body(*params)) for body in bodies.values()]

    def captured(x: Tensor) -> bool:
        return x.serial < start and (x.varies or bool(variables(x.buffer.shape)))

    read = [y for results in outputs for y in results]
    read += [x for step in in_order(read, lambda x: None if captured(x) else outermost(x), needs) for x in needs(step)]
    inputs = [*params, *(captures := list(dict.fromkeys(filter(captured, read))))]
    names = list(map(Names(()), (x.name for x in inputs)))
    pairs = zip(bodies, outputs, strict=True)
    return [freeze(name, inputs, ys, names, [f"y{at}" for at in range(len(ys))]) for name, ys in pairs], captures


def _flag(condition: object) -> Tensor:
    if not isinstance(condition, Tensor):
        raise InvalidProgram(f"a condition must be a tensor of one bool, not {condition!r:.80}")
    return reshape(condition, ())


def cond(condition: Tensor, then: Body, otherwise: Body) -> tuple[Tensor, ...]:
    """The tensors that `then()` gives if the one bool in `condition` is true, and else those of `otherwise()`."""
    sides, captures = regions({"then": then, "otherwise": otherwise})
    return branch(_flag(condition), *sides, captures)


def while_loop(condition: Body, body: Body, states: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The states after `states = body(*states)`, repeated while `condition(*states)` gives a true bool."""

    def trip(_: Tensor, *old: Tensor) -> list[Tensor]:
        new = _listed(body(*old))
        return [_flag(condition(*new)), *new]

    if not callable(condition) or not callable(body):
        raise InvalidProgram("while_loop takes two functions of the states, and then the states")
    start = [_flag(condition(*_listed(states))), *_listed(states)]
    (region,), captures = regions({"body": trip}, start)
    return loop(start, region, captures)[1:]


def scalar(extent: Dim) -> Tensor:
    """An extent as a scalar int64."""
    return constant(extent, INDEX) if type(extent) is int else reshape(extents([extent]), ())


def record(
    step: Graph, captures: Sequence[Tensor], states: Sequence[Tensor], room: Dim, condition: Body
) -> tuple[Tensor, ...]:
    """A loop over a region that takes a count and the states, and gives the next states and then rows to record.

    It goes on while `condition(count, *states)` holds, and gives the count, the states, and `room` rows of each kind.
    """

    def trip(count: Tensor, *old: Tensor) -> list[Tensor]:
        new = trace(step, inputs=[count, *old[: len(states)], *captures])[1]
        # Nothing reads a table again once its row is scattered, so the memory plan updates it in place.
        pairs = zip(old[len(states) :], new[len(states) :], strict=True)
        return [count + 1, *new[: len(states)], *(scatter_nd(table, reshape(count, [1]), row) for table, row in pairs)]

    _require_known_shapes(step)
    tables = [full((room, *as_shape(y.shape)), 0, y.dtype) for y in step.outputs[len(states) :]]
    return while_loop(lambda *all: condition(*all[: 1 + len(states)]), trip, [scalar(0), *states, *tables])


def scan(body: Body, states: Tensor | Sequence[Tensor], xs: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Runs `body(*states, *rows)` on the rows of `xs` in order. It gives the next states, and then rows to stack.

    The results are the last states, and then those stacks.
    """
    states, xs = _listed(states), _listed(xs)
    if not callable(body) or not xs or not all(x.ndim and x.shape[0] == xs[0].shape[0] for x in xs):
        raise InvalidProgram(f"scan takes a function, the states, and tensors of one length, not {xs}")
    length = xs[0].shape[0]
    (step,), captures = regions(
        {"step": lambda at, *old: body(*old, *(gather(x, at) for x in xs))}, [scalar(0), *states]
    )
    end = scalar(length)
    return record(step, captures, states, length, lambda count, *_: count < end)[1:]

"""Factorisations of matrices, and what they solve. The loops are unblocked, and so suit many small matrices."""

from __future__ import annotations

from refcomp.ops import te
from refcomp.ops.base import broadcast, clamped, floats, operator, require, spread
from refcomp.ops.reductions import reduce_prod
from refcomp.ops.statements import Code
from refcomp.spec.dtypes import INDEX
from refcomp.spec.scalar import Dim, Scalar, smallest
from refcomp.spec.tensor import Tensor


def _square(x: Tensor, name: str) -> Tensor:
    require(x.ndim >= 2 and x.shape[-1] == x.shape[-2], "square.1", f"{name} needs square matrices, not {x}")
    return floats(x, name)


def _swap(code: Code, first: Scalar, second: Scalar) -> None:
    kept = code.let(first, "kept")
    code.set(first, second)
    code.set(second, kept)


@operator
def lu(x: Tensor) -> tuple[Tensor, Tensor]:
    """Elimination with partial pivoting. It gives U with L below its diagonal, and the row swapped in at each step."""
    require(x.ndim >= 2, "lu.1", f"{x} does not hold matrices")
    code, y, (*batch, rows, columns) = Code(), floats(x, "lu"), x.shape
    a, pivots = Tensor(x.shape, y.dtype, "lu"), Tensor((*batch, smallest(rows, columns)), INDEX, "pivots")
    with code.each(x.shape) as at:
        code.set(a[at], y[at])
    with code.each(pivots.shape) as (*matrix, k):

        def element(i: Scalar, j: Scalar) -> Scalar:
            return a[(*matrix, i, j)]

        best = code.variable(k, "best")
        with code.loop(rows - 1 - k, "row") as below:
            size, most = abs(element(k + 1 + below, k)), abs(element(clamped(best, rows), k))
            code.set(best, te.select((size > most) | te.isnan(size), k + 1 + below, best))
        code.set(pivots[(*matrix, k)], best)
        with code.loop(columns, "column") as j:
            _swap(code, element(k, j), element(clamped(best, rows), j))
        with code.loop(rows - 1 - k, "row") as below:
            i = k + 1 + below
            ratio = code.let(te.select(element(k, k) == 0, 0, element(i, k) / element(k, k)), "ratio")
            code.set(element(i, k), ratio)
            with code.loop(columns - 1 - k, "column") as right:
                code.set(element(i, k + 1 + right), element(i, k + 1 + right) - ratio * element(k, k + 1 + right))
    return code.define([a, pivots]).astype(x.dtype), pivots


@operator
def pivot_order(pivots: Tensor, rows: Dim) -> Tensor:
    """Where each of so many `rows` came from, after each in turn was swapped with the one that its pivot names."""
    fits = pivots.dtype.is_int and pivots.ndim and pivots.shape[-1] <= rows
    require(fits, "pivot_order.1", f"{pivots} are not pivots of {rows} rows")
    code, order = Code(), Tensor((*pivots.shape[:-1], rows), INDEX, "order")
    with code.each(order.shape) as at:
        code.set(order[at], at[-1])
    with code.each(pivots.shape) as at:
        _swap(code, order[at], order[(*at[:-1], pivots[at])])
    return code.define([order])


def signed_pivots(x: Tensor) -> Tensor:
    """The diagonal of U, negated where rows were swapped. Its product is the determinant."""
    factors, pivots = lu(_square(x, "determinant"))

    def element(*at: Scalar) -> Scalar:
        return te.select(pivots[at] == at[-1], factors[(*at, at[-1])], -factors[(*at, at[-1])])

    return te.compute(pivots.shape, element, "signed")


@operator
def determinant(x: Tensor) -> Tensor:
    """The determinant of each matrix, from its `lu`."""
    return reduce_prod(signed_pivots(x), -1).astype(x.dtype)


@operator
def cholesky(x: Tensor) -> Tensor:
    """The lower triangle L with `L @ L.T == x`, from that of `x`. Its diagonal is positive only if `x` is definite."""
    code, y = Code(), _square(x, "cholesky")
    low = Tensor(x.shape, y.dtype, "cholesky")
    with code.each(x.shape) as at:
        code.set(low[at], 0)
    with code.each(x.shape[:-1]) as (*matrix, i), code.loop(i + 1, "column") as j:
        rest = code.variable(y[(*matrix, i, j)], "rest")
        with code.loop(j, "k") as k:
            code.set(rest, rest - low[(*matrix, i, k)] * low[(*matrix, j, k)])
        code.set(low[(*matrix, i, j)], te.select(i == j, te.sqrt(rest), rest / low[(*matrix, j, j)]))
    return code.define([low]).astype(x.dtype)


@operator
def solve_triangular(a: Tensor, b: Tensor, upper: bool = False, unit: bool = False) -> Tensor:
    """The `x` with `a @ x == b`, by substitution. It reads one triangle of `a`, and with `unit` not its diagonal."""
    code, factor = Code(), _square(a, "solve_triangular")
    fits = b.dtype is a.dtype and b.ndim >= 2 and b.shape[-2] == a.shape[-1]
    require(fits, "solve_triangular.1", f"{b} is not columns that {a} can give")
    (n, columns), given = b.shape[-2:], b.astype(factor.dtype)
    x = Tensor((*broadcast([a.shape[:-2], b.shape[:-2]]), n, columns), factor.dtype, "solution")
    with code.each(x.shape) as at:
        code.set(x[at], given[spread(b.shape, at)])
    with code.each([*x.shape[:-2], columns, n]) as (*matrix, column, step):
        own, i = spread(a.shape[:-2], matrix), n - 1 - step if upper else step
        rest = code.variable(x[(*matrix, i, column)], "rest")
        with code.loop(step, "solved") as solved:
            k = n - 1 - solved if upper else solved
            code.set(rest, rest - factor[(*own, i, k)] * x[(*matrix, k, column)])
        code.set(x[(*matrix, i, column)], rest if unit else rest / factor[(*own, i, i)])
    return code.define([x]).astype(a.dtype)

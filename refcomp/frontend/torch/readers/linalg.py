"""Readers of the factorisations and solvers of small matrices. As in LAPACK, pivots count from 1."""

from __future__ import annotations

from refcomp import ops
from refcomp.frontend.layers import need
from refcomp.frontend.torch.call import Call, Readers, counting
from refcomp.graph.matching import at_rank
from refcomp.ops.base import broadcast
from refcomp.ops.factorizations import signed_pivots
from refcomp.spec.dtypes import INDEX, DType
from refcomp.spec.scalar import Dim, smallest, surely
from refcomp.spec.tensor import Tensor

reads = Readers()
MOST_ROWS = 32
"""Larger matrices need the blocked algorithms that torch has."""


def _small(a: Tensor) -> Tensor:
    need(surely(smallest(*a.shape[-2:]) <= MOST_ROWS), f"only matrices of up to {MOST_ROWS} rows are supported")
    return a


def _turned(a: Tensor, does: bool = True) -> Tensor:
    return ops.moveaxis(a, -1, -2) if does else a


def _identity(rows: Dim, columns: Dim, dtype: DType) -> Tensor:
    return ops.equal(counting(rows, 0, 2), ops.arange(columns)).astype(dtype)


def _diagonal(a: Tensor) -> Tensor:
    n = smallest(*a.shape[-2:])
    return ops.einsum("...ii->...i", [ops.take_range(ops.take_range(a, -1, 0, n), -2, 0, n)])


def _info(call: Call, fails: Tensor, raises: bool) -> Tensor:
    """LAPACK's status: the first place at which a diagonal fails, counted from 1, or else 0."""
    if raises:
        call.check(~fails, "a matrix is singular or not positive definite")
    return ops.where(ops.reduce_max(fails, -1), ops.squeeze(ops.true_positions(fails, 1), -1) + 1, 0)


@reads("_linalg_check_errors")
def check_errors(call: Call, info: Tensor, name: str, *, is_matrix: bool) -> list[Tensor]:
    call.check(ops.equal(info, 0), f"{name}: a matrix is singular or not positive definite")
    return []


@reads("higher_order.with_effects")
def with_effects(call: Call, operator: str, *given: Tensor | str, **named: object) -> Tensor:
    need(operator == "_linalg_check_errors", f"the side effect of {operator} is not supported")
    reads[operator](call, *given, **named)
    return ops.full([0], 0)


@reads("_linalg_det")
def det(call: Call, a: Tensor) -> Tensor:
    return ops.determinant(_small(a))


@reads("_linalg_slogdet")
def slogdet(call: Call, a: Tensor) -> tuple[Tensor, Tensor]:
    pivots = signed_pivots(_small(a))
    return ops.reduce_prod(ops.sign(pivots), -1), ops.reduce_sum(ops.log(ops.absolute(pivots)), -1)


@reads("linalg_lu_factor_ex")
def lu_factor(call: Call, a: Tensor, *, pivot: bool, check_errors: bool) -> tuple[Tensor, Tensor, Tensor]:
    need(pivot, "it is supported only with pivoting")
    factors, pivots = ops.lu(_small(a))
    return factors, pivots + 1, _info(call, ops.equal(_diagonal(factors), 0), check_errors)


@reads("lu_unpack")
def lu_unpack(call: Call, factors: Tensor, pivots: Tensor, data: bool = True, order: bool = True) -> list[Tensor]:
    (rows, columns), nothing = factors.shape[-2:], ops.full([0], 0)
    n, sources = smallest(rows, columns), ops.pivot_order(pivots.astype(INDEX) - 1, rows)
    low = ops.triangle(ops.take_range(factors, -1, 0, n), -1, False) + _identity(rows, n, factors.dtype)
    triangles = [low, ops.triangle(ops.take_range(factors, -2, 0, n))] if data else [nothing] * 2
    return [ops.equal(counting(rows, 0, 2), ops.expand_dims(sources, -2)) if order else nothing, *triangles]


@reads("linalg_lu")
def lu(call: Call, a: Tensor, *, pivot: bool) -> list[Tensor]:
    return lu_unpack(call, *lu_factor(call, a, pivot=pivot, check_errors=False)[:2])


def _reordered(b: Tensor, order: Tensor) -> Tensor:
    shape = broadcast([b.shape, (*order.shape, 1)])
    return ops.gather_elements(ops.expand(b, shape), ops.expand(ops.expand_dims(order, -1), shape), -2)


@reads("linalg_lu_solve")
def lu_solve(call: Call, factors: Tensor, pivots: Tensor, b: Tensor, *, left: bool, adjoint: bool) -> Tensor:
    order, y = ops.pivot_order(pivots.astype(INDEX) - 1, _small(factors).shape[-1]), _turned(b, not left)
    if left != adjoint:
        y = ops.solve_triangular(factors, ops.solve_triangular(factors, _reordered(y, order), False, True), True)
    else:
        y = ops.solve_triangular(_turned(factors), ops.solve_triangular(_turned(factors), y), True, True)
        y = _reordered(y, ops.scatter_elements(order, order, ops.expand(ops.arange(order.shape[-1]), order.shape), -1))
    return _turned(y, not left)


@reads("_linalg_solve_ex")
def solve(call: Call, a: Tensor, b: Tensor, *, left: bool, check_errors: bool) -> tuple[Tensor | None, ...]:
    factors, pivots, info = lu_factor(call, a, pivot=True, check_errors=check_errors)
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    columns = ops.expand_dims(b, -1) if is_vector else b
    return lu_solve(call, factors, pivots, columns, left=left, adjoint=False), None, None, info


@reads("linalg_inv_ex")
def inverse(call: Call, a: Tensor, *, check_errors: bool) -> tuple[Tensor | None, ...]:
    ones = at_rank(_identity(a.shape[-1], a.shape[-1], a.dtype), a.ndim)
    return solve(call, a, ones, left=True, check_errors=check_errors)[::3]


@reads("linalg_solve_triangular")
def solve_triangular(call: Call, a: Tensor, b: Tensor, *, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    y = ops.solve_triangular(_turned(_small(a), not left), _turned(b, not left), upper == left, unitriangular)
    return _turned(y, not left)


@reads("triangular_solve")
def triangular_solve(call: Call, b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> list[Tensor]:
    y = ops.solve_triangular(_turned(_small(a), transpose), b, upper != transpose, unit)
    return [y, ops.expand(a, (*y.shape[:-1], 1))]


@reads("linalg_cholesky_ex cholesky")
def cholesky(call: Call, a: Tensor, upper: bool, check_errors: bool = True) -> tuple[Tensor, Tensor]:
    low = ops.cholesky(_turned(_small(a), upper))
    return _turned(low, upper), _info(call, ~(_diagonal(low) > 0), check_errors)


@reads("cholesky_solve")
def cholesky_solve(call: Call, b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    low = _turned(_small(factor), upper)
    return ops.solve_triangular(_turned(low), ops.solve_triangular(low, b), True)


@reads("cholesky_inverse")
def cholesky_inverse(call: Call, factor: Tensor, upper: bool) -> Tensor:
    call.check(_diagonal(factor), "cholesky_inverse: a factor has a zero on its diagonal")
    return cholesky_solve(call, _identity(factor.shape[-1], factor.shape[-1], factor.dtype), factor, upper)

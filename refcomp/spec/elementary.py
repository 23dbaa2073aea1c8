"""The elementary functions, each defined once in basic operations, so that every target gives the same bits."""

from __future__ import annotations

from dataclasses import dataclass

from refcomp.spec.dtypes import DType
from refcomp.spec.expr import Expr, Var

NAMES = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "sigmoid", "erf", "rsqrt"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)


@dataclass(frozen=True)
class Definition:
    """Straight-line code: each step names a value that later steps and the result may use."""

    params: tuple[Var, ...]
    steps: tuple[tuple[Var, Expr], ...]
    result: Expr


def definition(name: str, dtype: DType) -> Definition:
    """The function `name` for float32 or float64."""
    raise NotImplementedError(name)

"""An ATen graph as plain data, which can be hashed, pickled and read again without torch.

A tensor is a `Buffer`, and a symbolic number an `Expr`. A variable with a bound is a size. One without is a *value*: a
float, or an integer that may be negative, which a graph holds in a tensor of no axes.
"""

from __future__ import annotations

from dataclasses import dataclass

from refcomp.spec.dtypes import DType
from refcomp.spec.expr import Buffer, Expr
from refcomp.spec.tensor import Data


@dataclass(frozen=True)
class Step:
    """The call of an overload, with every argument of its schema. A later result that nothing reads is None.

    `promoted` is the dtype in which the first two arguments meet, if the result's does not tell.
    """

    operator: str
    arguments: tuple[object, ...]
    keywords: tuple[tuple[str, object], ...]
    results: tuple[Buffer | Expr | None, ...]
    promoted: DType | None = None


@dataclass(frozen=True)
class Block:
    """A graph, or a body of control flow in one."""

    inputs: tuple[Buffer | Expr, ...]
    constants: tuple[tuple[Buffer, Data], ...]
    steps: tuple[Step, ...]
    outputs: tuple[Buffer | Expr, ...]

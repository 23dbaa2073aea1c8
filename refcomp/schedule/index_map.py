"""A user's function from indices to indices, such as `lambda i, j: (j // 4, i, j % 4)`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from numbers import Integral

from refcomp.schedule.primitive import Refusal
from refcomp.spec.dtypes import INDEX
from refcomp.spec.expr import Const, Expr, Op, Var, const, substitute
from refcomp.spec.limits import MAX_RANK
from refcomp.spec.node import Node, walk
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
            result = self.function(*self.inputs)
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

"""`PyExprMutator`: a user's pass that replaces calls of Relax's operators.

A graph holds refcomp's operators, which are not Relax's one for one. So the pass walks the calls as they were written,
which the tensors of the graph's source remember.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import SimpleNamespace

from refcomp.compat.tvm.expressions import Written, for_tvm
from refcomp.compat.tvm.graphs import BlockBuilder, function
from refcomp.compat.tvm.modules import Mod
from refcomp.compat.tvm.names import SEE_GUIDE, Incomplete, export
from refcomp.compat.tvm.operators import RELAX
from refcomp.spec.graph import Graph, freeze, leaves, mapped, outermost, trace
from refcomp.spec.tensor import Origin, Stage, Tensor, in_order
from refcomp.support.errors import Error


@export("ir.Op")
class Op(str):
    """An operator's name, such as "relax.nn.relu"."""

    name = property(str)
    get = staticmethod(lambda op_name: Op(op_name))


@export("relax.Call")
class Call(Incomplete):
    """A call that is not made yet. `attrs` has the arguments that were given by name."""

    def __init__(self, op: str, args: Sequence[object], attrs: SimpleNamespace | None = None) -> None:
        self.op, self.args, self.attrs = Op(op), list(args), attrs or SimpleNamespace()

    def result(self) -> object:
        if (operator := RELAX.get(self.op.removeprefix("relax."))) is None:
            raise Error(f"there is no operator {self.op}; {SEE_GUIDE}")
        return operator(*self.args, **vars(self.attrs))


def _call_of(written: Written, changed: Mapping[Tensor, Tensor]) -> Call:
    if not written.name:
        raise Error(f"a mutator cannot follow a call of another Relax function; {SEE_GUIDE}")
    args, values = mapped([[*written.args], [*written.named.values()]], Tensor, lambda x: changed.get(x, x))
    named = dict(zip(written.named, values, strict=True))
    args += [named.pop(key) for key in list(named) if isinstance(named[key], Tensor) and not key.startswith("out_")]
    return Call(f"relax.{written.name}", args, SimpleNamespace(**named))


def _maker(x: Tensor) -> Written | Stage | Origin | None:
    written = vars(x).get("written")
    return written if written and x in written.outputs else outermost(x)


class _Builder(BlockBuilder):
    def emit(self, expr: object, name_hint: str = "") -> object:
        return expr.result() if isinstance(expr, Call) else expr


@export("relax.PyExprMutator relax.expr_functor.PyExprMutator")
class PyExprMutator(Incomplete):
    """A subclass's `visit_call_` gets each call, after those that it reads, and returns it or what to put there."""

    def __init__(self, mod: Mod | None = None) -> None:
        others = {name for name in dir(self) if name.startswith("visit_")} - set(dir(PyExprMutator))
        if others:
            raise Error(f"a mutator may have only visit_call_, not {min(others)}; {SEE_GUIDE}")
        self.builder_ = _Builder(mod)

    def visit_call_(self, op: Call) -> object:
        return op

    def visit_expr_post_order(self, expr: Call) -> Call:
        """The call itself, whose arguments have been visited."""
        return expr

    def lookup_binding(self, var: Tensor) -> Call | None:
        """The call that gave a tensor."""
        return _call_of(written, {}) if isinstance(written := _maker(var), Written) else None

    def visit_expr(self, expr: object) -> object:
        """A function with its calls replaced. Anything within one has been visited already."""
        if not isinstance(expr, Graph):
            return expr
        if "source" not in vars(expr) or any(node.regions for node in expr.nodes) or expr.data_sizes:
            raise Error(
                "a mutator takes a function as a script, a BlockBuilder or an nn.Module made it, with no `if` and no "
                f"size from the data; {SEE_GUIDE}"
            )
        (params, body), changed = vars(expr)["source"], dict[Tensor, Tensor]()
        for step in in_order(leaves([body], Tensor), _maker):  # type: ignore[arg-type]
            assert step is not None
            if isinstance(step, Written):
                results = leaves([self.builder_.emit(self.visit_call_(_call_of(step, changed)))], Tensor)
            else:
                results = _again(step.inputs, step.outputs, changed)
            if len(results) != len(step.outputs):
                raise Error(f"a call with {len(step.outputs)} results cannot be replaced by {results}")
            changed |= zip(step.outputs, results, strict=True)
        return function(params, mapped(body, Tensor, lambda x: changed.get(x, x)), expr.name)


@for_tvm
def _again(inputs: Sequence[Tensor], outputs: Sequence[Tensor], changed: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """What a te function or one of refcomp's operators gives on the changed tensors."""
    given = list(dict.fromkeys(inputs))
    step = freeze("step", given, outputs, [x.name for x in given], [y.name for y in outputs])
    return trace(step, inputs=[changed.get(x, x) for x in given])[1]


export("relax.expr_functor.mutator")(lambda cls: cls)

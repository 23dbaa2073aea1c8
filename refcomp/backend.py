"""All that another package's back end needs: the protocol, the nodes of a lowered func, and the shared passes."""

from refcomp.lowering import host_passes
from refcomp.spec.backend import (
    Backend,
    Cache,
    Chains,
    Executable,
    Options,
    Outcome,
    Pass,
    Plan,
    Scheduled,
    Slot,
    Step,
    Target,
)
from refcomp.spec.dtypes import DType
from refcomp.spec.elementary import NAMES as ELEMENTARY
from refcomp.spec.elementary import definition
from refcomp.spec.expr import Buffer, Const, Expr, Load, Op, Var
from refcomp.spec.ir import Alloc, Assert, For, Func, If, Let, LoopKind, Stmt, Store, While

__all__ = ["Backend", "Cache", "Executable", "Options", "Pass", "Plan", "Scheduled", "Slot", "Step", "Target"]
__all__ += ["Alloc", "Assert", "For", "Func", "If", "Let", "LoopKind", "Stmt", "Store", "While"]
__all__ += ["Buffer", "Const", "DType", "Expr", "Load", "Op", "Var"]
__all__ += ["ELEMENTARY", "Chains", "Outcome", "definition", "host_passes"]

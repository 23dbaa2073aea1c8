"""Every scalar operation on every dtype, at the edges, on every back end, against its definition."""

import ml_dtypes
import numpy as np
import pytest

from conformance.runner import differences
from refcomp.spec import elementary
from refcomp.spec.arithmetic import SIGNATURES, apply
from refcomp.spec.dtypes import BOOL, DType
from refcomp.spec.expr import CHOICES, Buffer, Const, Load, Op, Var, const, op
from refcomp.spec.ir import For, Func, LoopKind, Store

LANES = 8


@np.errstate(all="ignore")
def edges(dtype):
    """Values at which implementations tend to part ways."""
    if dtype is BOOL:
        return np.array([False, True])
    if dtype.is_int:
        values = [0, 1, 2, 3, 7, 100, dtype.bits - 1, dtype.bits, dtype.highest - 1, dtype.highest, dtype.lowest]
        values += [
            2**11 + 1,
            2**24 + 1,
            2**24 + 2**16 + 1,
            2**53 + 1,
            2**60 + 2**36 + 1,
            2**60 + 2**52 + 1,
        ]  # near ties
        values += [-value for value in values]
        return np.array(sorted({value for value in values if dtype.lowest <= value <= dtype.highest}), dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)
    values = [0, 0.3, 0.5, 1, 1.5, 2.5, 3, 20, 88.5, 128, 255.5, 65520, 2.0**31, 2.0**32, 2.0**63, 2.0**64, np.inf]
    values += [1 + 2.0**-8 + 2.0**-40, 1 + 2.0**-11 + 2.0**-40, 1 + float(info.eps), 1 - float(info.eps)]
    values += [float(limit) for limit in (info.smallest_subnormal, info.smallest_normal, info.eps / 2, info.max)]
    return np.array([*values, *(-value for value in np.array(values, float)), np.nan]).astype(dtype.numpy)


def operands(dtype):
    """Every pair of edge values, and a third operand that brings a product's low bits to the top."""
    values = edges(dtype)
    rows = -(-(values.size**2) // LANES)
    a, b = (np.resize(grid, (rows, LANES)) for grid in np.meshgrid(values, values))
    random = np.random.default_rng(0)
    c, flag = random.choice(values, a.shape), random.random(a.shape) < 0.5
    if dtype.is_float:
        c = np.where(flag, c, apply("neg", [apply("mul", [a, b], dtype)], dtype))
    return {"A": a, "B": b, "C": c, "Flag": flag}


def expressions(group, dtype, a, b, c, flag):
    for name, signature in SIGNATURES.items():
        if dtype not in signature.dtypes or (name in elementary.NAMES) != (group == "elementary"):
            continue
        if group == "constants":  # these meet the simplifier, and the compilers' own folding
            values = [0, -0.0, 1, np.nan] if dtype.is_float else [0, 1, -1, 7, dtype.lowest, dtype.bits]
            for value in [value for value in values if not value < dtype.lowest and not value > dtype.highest]:
                if signature.arity == 2:
                    yield from (op(name, a, const(value, dtype)), op(name, const(value, dtype), b))
        elif name == "cast":
            yield from (Op(name, (a,), other) for other in DType if other is not dtype)
        elif name == "bitcast":
            yield from (Op(name, (a,), to) for to in DType if to.bits == dtype.bits and to not in (dtype, BOOL))
        else:
            yield op(name, flag, a, b) if name in CHOICES else op(name, *(a, b, c)[: signature.arity])


@pytest.mark.parametrize("kind", [LoopKind.SERIAL, LoopKind.VECTOR], ids=["scalar", "vector"])
@pytest.mark.parametrize(
    ("group", "dtype"),
    [(group, dtype) for group in ("basic", "constants") for dtype in DType]
    + [("elementary", dtype) for dtype in DType if dtype.is_float],
    ids=str,
)
def test_operations(group, dtype, kind, machine):
    inputs = operands(dtype)
    if group == "constants":
        inputs = dict.fromkeys(inputs, np.resize(edges(dtype), (7, LANES))) | {"Flag": np.zeros((7, LANES), bool)}
    shape, i, j = tuple(map(Const, inputs["A"].shape)), Var("i"), Var("j")
    params = [Buffer(name, shape, BOOL if name == "Flag" else dtype) for name in inputs]
    exprs = list(dict.fromkeys(expressions(group, dtype, *(param[i, j] for param in params))))
    outputs = [Buffer(f"Out{at}", shape, expr.dtype) for at, expr in enumerate(exprs)]
    stores = tuple(Store(output, (i, j), expr) for output, expr in zip(outputs, exprs, strict=True))
    loops = For(i, shape[0], (For(j, shape[1], stores, kind),), LoopKind.PARALLEL)
    results = machine.build(Func("operations", (*params, *outputs), (loops,)))(**inputs)
    faults = []
    for expr, got in zip(exprs, results, strict=True):
        args = [
            inputs[arg.buffer.name] if isinstance(arg, Load) else np.full(got.shape, arg.value, dtype.numpy)
            for arg in expr.args
        ]
        want = apply(expr.name, args, expr.dtype)
        for at in map(tuple, np.argwhere(differences(got, want))[:1]):
            faults.append(f"{expr} of {[arg[at].item() for arg in args]} is {want[at]}, not {got[at]}")
    assert not faults, "\n".join(faults)

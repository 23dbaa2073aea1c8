"""Reads the cases, and runs programs on one target."""

import json
import tomllib
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import refcomp
from refcomp.driver.backends import find_target
from refcomp.graph.folding import known_tensors
from refcomp.spec.dtypes import as_dtype
from refcomp.spec.ir import Call, Func, statements

KINDS = {
    "steps": "schedule",
    "before": "pair",
    "model": "onnx",
    "program": "func",
    "rewrite": "rewrite",
    "expansion": "expansion",
    "breaks": "check",
    "value": "operator",
}
"""The first of these fields that a case has decides its kind."""
FOR_EACH_TARGET = ("func", "schedule", "onnx", "operator")


def subjects(program):
    """The operators, primitives and instructions in a program. An operator that is folded never reaches a target."""
    if isinstance(program, refcomp.Schedule):
        return {("primitives", step.name) for step in program.trace.steps} | subjects(program.func)
    if isinstance(program, refcomp.Graph):
        known = known_tensors(program)
        callees = [x.callee for x in program.nodes if x.results[0] not in known or x.sizes]
        callees += [region for x in program.nodes for region in x.regions]
        return set().union(*({("operators", each)} if isinstance(each, str) else subjects(each) for each in callees))
    calls = statements(program) if isinstance(program, Func) else ()
    return {("instructions", stmt.instruction.name) for stmt in calls if isinstance(stmt, Call)}


class Machine:
    """A target. Where its code cannot run, it is still compiled, and the interpreter runs the lowered program.

    It notes the `subjects` that were `built`, those that `ran`, and those that a case found `unfit` for the target.
    """

    def __init__(self, spelling):
        self.spelling = spelling
        backend, self.target = find_target(spelling)
        self.absent = backend.unavailable(self.target)
        self.interprets = self.target.name == "interp"
        self.built, self.ran, self.unfit = set(), set(), set()

    def build(self, program, strict=False, check=True):
        """A kernel. With `check`, its every pass was replayed, and its every call is matched."""
        self.built |= (found := subjects(program))
        kernel = refcomp.build(program, self.spelling, strict=strict, check=check)
        kernel = refcomp.build(kernel.program, "interp") if self.absent else kernel

        def call(*args, **named):
            results = kernel(*args, **named)
            self.ran |= found
            return results

        return call

    def lacks(self, case):
        """Why a case is not for this target, if it is not."""
        name, feature = self.target.name, case.get("features", {}).get(self.target.name)
        if name not in case.get("targets", [name]):
            return f"only for {', '.join(case['targets'])}"
        return f"the target lacks {feature}" if feature and feature not in self.target.features else None

    def skip(self, unfit, reason):
        self.unfit |= unfit
        pytest.skip(reason)


@cache
def all_cases():
    found, bases = [], {}
    for path in sorted(Path(__file__).with_name("cases").rglob("*")):
        if path.suffix == ".toml":
            tables = tomllib.loads(path.read_text("utf-8-sig"))
            found += [(path.stem, case) for case in tables.get("case", [])]
            if again := bases.keys() & tables.get("base", {}):
                raise ValueError(f"{path.name} defines the base {min(again)}, and so does an earlier file")
            bases |= tables.get("base", {})
        elif path.suffix == ".jsonl":
            found += [
                (path.stem, json.loads(line)) for line in path.read_text("utf-8-sig").splitlines() if line.strip()
            ]
    return [(file, bases[case["base"]] | case if "base" in case else case) for file, case in found]


def _of_kind(kind):
    for file, case in all_cases():
        if not (field := next((field for field in KINDS if field in case), None)):
            raise ValueError(f"a case in {file} has none of the fields {', '.join(KINDS)}: {case}")
        if KINDS[field] == kind:
            yield case | {"id": f"{file}/{case.get('name') or case['breaks']}"}


def cases(kind):
    """Parametrises a test by the cases of one kind."""
    return pytest.mark.parametrize("case", [pytest.param(case, id=case["id"]) for case in _of_kind(kind)])


def case_ids():
    """Those of the cases that each target is given."""
    return {case["id"] for kind in FOR_EACH_TARGET for case in _of_kind(kind)}


def array(value, dtype=None):
    """An array from `{dtype, shape, data}`, or from nested lists and the dtype of the parameter they are for."""
    if isinstance(value, dict):
        dtype = as_dtype(value["dtype"]) if "dtype" in value else dtype
        values = np.array(value["data"], dtype.numpy)
        return values.reshape(value.get("shape", values.shape))
    return np.array(value, dtype.numpy)


def arrays(values, func):
    """Arrays by parameter name, from a table by name or a list by position. A null is left out."""
    params = {param.name: param for param in func.params}
    named = values if isinstance(values, dict) else dict(zip(params, values, strict=True))
    return {name: array(value, params[name].dtype) for name, value in named.items() if value is not None}


def differences(got, want):
    """Where two arrays differ in their bits. Any NaN equals any NaN."""
    bits = f"u{want.itemsize}"
    with np.errstate(invalid="ignore"):  # comparing a signalling NaN raises the flag
        return (got.view(bits) != want.view(bits)) & ~((got != got) & (want != want))


def assert_right(name, got, want, case):
    """A case that gives tolerances is compared by value, and any other bit for bit."""
    assert (name, got.dtype, got.shape) == (name, want.dtype, want.shape)
    if case.get("rtol") or case.get("atol"):
        wide = got.astype(np.float64), want.astype(np.float64)
        np.testing.assert_allclose(*wide, case.get("rtol", 0), case.get("atol", 0), err_msg=name)
    else:
        wrong = differences(got, want) & ((got != want) if "rtol" in case else True)
        assert not wrong.any(), f"{name} differs first at {np.argwhere(wrong)[0].tolist()}:\n{got}\nshould be\n{want}"

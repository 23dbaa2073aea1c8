"""Reads the cases, and runs programs on one target."""

import json
import tomllib
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import refcomp
from refcomp.driver.backends import find_target
from refcomp.spec.dtypes import as_dtype

KINDS = {"steps": "schedule", "before": "pair", "model": "onnx", "program": "func", "rewrite": "rewrite"}
"""The first of these fields that a case has decides its kind."""


class Machine:
    """A target. Where its code cannot run, it is still compiled, and the interpreter runs the lowered program."""

    def __init__(self, spelling):
        self.spelling = spelling
        backend, self.target = find_target(spelling)
        self.absent = backend.unavailable(self.target)
        self.interprets = self.target.name == "interp"

    def build(self, program, strict=False):
        """A kernel whose every pass was replayed, and whose every call is matched."""
        kernel = refcomp.build(program, self.spelling, strict=strict, check=True)
        return refcomp.build(kernel.program, "interp") if self.absent else kernel


@cache
def all_cases():
    found, bases = [], {}
    for path in sorted(Path(__file__).with_name("cases").rglob("*")):
        if path.suffix == ".toml":
            tables = tomllib.loads(path.read_text("utf-8-sig"))
            found += [(path.stem, case) for case in tables.get("case", [])]
            bases |= tables.get("base", {})
        elif path.suffix == ".jsonl":
            found += [
                (path.stem, json.loads(line)) for line in path.read_text("utf-8-sig").splitlines() if line.strip()
            ]
    return [(file, bases[case["base"]] | case if "base" in case else case) for file, case in found]


def cases(kind):
    """Parametrises a test by the cases of one kind."""
    chosen = [
        pytest.param(case, id=f"{file}/{case['name']}")
        for file, case in all_cases()
        if next(KINDS[field] for field in KINDS if field in case) == kind
    ]
    return pytest.mark.parametrize("case", chosen)


def array(value, dtype=None):
    """An array from `{dtype, shape, data}`, or from nested lists and the dtype of the parameter they are for."""
    if isinstance(value, dict):
        dtype = as_dtype(value["dtype"]) if "dtype" in value else dtype
        return np.array(value["data"], dtype.numpy).reshape(value["shape"])
    return np.array(value, dtype.numpy)


def arrays(values, func):
    """Arrays by parameter name, from a table by name or a list by position. A null is left out."""
    params = {param.name: param for param in func.params}
    named = values if isinstance(values, dict) else dict(zip(params, values, strict=True))
    return {name: array(value, params[name].dtype) for name, value in named.items() if value is not None}


def differences(got, want):
    """Where two arrays differ in their bits. Any NaN equals any NaN."""
    bits = f"u{want.itemsize}"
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

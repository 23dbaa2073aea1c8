"""Runs onnx's own node tests, with their own tolerances. Each must pass, or be refused by name."""

import re
import sys
import warnings
from collections import Counter
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

import refcomp
from conformance import campaign
from refcomp.onnx import InferenceSession

FLOOR = 2120
DRAWN = re.compile(r"test_(bernoulli|random|multinomial|training_dropout(?!_zero_ratio))")
"""The tests that expect NumPy's own random numbers, which ONNX does not ask of a runtime."""


@cache
def node_tests():
    """The installed onnx package's cases, by name."""
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in collect_testcases(None)}


def _value(stored):
    if isinstance(stored, list):
        return list(map(_value, stored))
    if isinstance(stored, onnx.TensorProto):
        return onnx.numpy_helper.to_array(stored)
    return None if stored is None else np.asarray(stored)


def _parts(value):
    """The structure of some outputs, and their arrays."""
    if not isinstance(value, list):
        return (None, []) if value is None else ("tensor", [np.asarray(value)])
    parts = list(map(_parts, value))
    return [form for form, _ in parts], [array for _, arrays in parts for array in arrays]


def _mismatch(runtime, case):
    """How a runtime's answers differ from a case's, or None."""
    for inputs, outputs in case.data_sets:
        feeds = {port.name: _value(value) for port, value in zip(case.model.graph.input, inputs, strict=True)}
        (form, got), (wanted_form, want) = _parts(runtime.run(None, feeds)), _parts(_value(list(outputs)))
        if form != wanted_form:
            return f"the outputs are {form}, not {wanted_form}"
        if DRAWN.match(case.name):
            got, want = ([np.zeros_like(array) for array in side] for side in (got, want))
        try:
            Runner.assert_similar_outputs(want, got, case.rtol, case.atol)
        except AssertionError as error:
            return " ".join(str(error).split())[:400]
    return None


def judge(case, target):
    """A verdict and its detail: "passed", "drawn", "refused", "excused" if onnx's evaluator misses too, or "failed"."""
    try:
        mismatch = _mismatch(InferenceSession(case.model, target=target), case)
    except (refcomp.InvalidProgram, refcomp.TargetError) as error:
        cause = str(error).splitlines()[0].rpartition("': ")[2]
        return "refused" if "not supported" in cause else "failed", cause
    if mismatch is None:
        return "drawn" if DRAWN.match(case.name) else "passed", ""
    with warnings.catch_warnings(action="ignore"):
        return "excused" if _mismatch(ReferenceEvaluator(case.model), case) else "failed", mismatch


def report(target, cases, processes):
    """Prints a target's summary, and returns each test's verdict."""
    verdicts, refusals = {}, Counter()
    results = campaign.outcomes(judge, [(case, target) for case in cases], processes)
    for case, (verdict, detail) in zip(cases, results, strict=True):
        verdicts[case.name] = verdict
        if verdict == "refused":
            refusals[detail] += 1
        elif verdict not in ("passed", "drawn"):
            print(f"FAILED {case.name}: {detail}" if verdict == "failed" else f"excused {case.name}", flush=True)
    for cause, count in refusals.most_common():
        print(f"{count:5} refused: {cause}")
    counts = Counter(verdicts.values())
    totals = ", ".join(
        f"{counts[verdict]} {verdict}" for verdict in ("passed", "drawn", "refused", "excused", "failed")
    )
    print(f"{target}: of the {len(cases)} node tests of onnx {onnx.__version__}, {totals}", flush=True)
    return verdicts


def main(argv=None):
    parser = campaign.arguments(__doc__)
    parser.add_argument("-k", dest="pattern", default="", help="only the tests whose names match; the floor is then 1")
    options = parser.parse_args(argv)
    cases = [case for name, case in node_tests().items() if re.search(options.pattern, name)]
    runs = {target: report(target, cases, options.processes) for target in options.target or ["interp", "cpu"]}
    floor = 1 if options.pattern else FLOOR
    faults = [f"{target} has failures" for target, verdicts in runs.items() if "failed" in verdicts.values()]
    passed = {target: {name for name in verdicts if verdicts[name] == "passed"} for target, verdicts in runs.items()}
    faults += [f"{target} passes fewer than {floor}" for target in runs if len(passed[target]) < floor]
    if uneven := set.union(*passed.values()) - set.intersection(*passed.values()):
        faults.append(f"only some targets pass {', '.join(sorted(uneven)[:20])}")
    return "\n".join(faults) or 0


if __name__ == "__main__":
    sys.exit(main())

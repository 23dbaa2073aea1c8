"""Tunes generated funcs and models. No space may be empty, no trial may fail, and each winner must be right."""

import sys
import tempfile
import warnings
from collections import Counter
from contextlib import contextmanager
from random import Random
from unittest import mock

import numpy as np

import refcomp
from conformance import campaign
from conformance.awkward_models import generate
from conformance.random_programs import random_program
from conformance.runner import Machine
from conformance.shapes import assert_answers
from refcomp import te
from refcomp.frontend.onnx import read
from refcomp.tuner import trial, workers

TARGETS = ["cpu", "cuda", "cortex-m4", "cortex-m7", "aarch64"]


@contextmanager
def in_process():
    """Trials run in this process, and are timed briefly, so that a small tuning run takes little time."""

    def ask(worker, timeout, *request):
        return workers.attempt(vars(worker).setdefault("trial", trial.Trial()), *request)

    with (
        mock.patch.object(workers.Worker, "ask", ask),
        mock.patch.multiple(trial, TRIAL_SECONDS=0.002, FINAL_SECONDS=0.01),
    ):
        yield


def layer(rng):
    """A matmul or a convolution that is large enough for the fast rules, its inputs, and its exact result."""

    def some(most):
        return rng.choice((1, 2, 3, 4, 8, 16, rng.randint(1, most), rng.randint(1, most)))

    narrow, wide = rng.choice(
        [("float32", "float32"), ("float32", "float32"), ("int8", "int32"), ("float16", "float32")]
    )
    taps, stride, channels, features = rng.choice((0, 0, 1, 2, 3)), rng.choice((1, 2)), some(40), some(70)
    rows, columns = (some(12), some(12)) if taps else (some(90), 1)
    taps, stride = (taps, stride) if taps else (1, 1)
    shapes = ((rows - 1) * stride + taps, (columns - 1) * stride + taps, channels), (taps, taps, channels, features)
    x, w = (te.placeholder(shape, narrow, name) for shape, name in zip(shapes, "xw", strict=True))
    r, s, c = (te.reduce_axis((0, n), name) for n, name in zip((taps, taps, channels), "rsc", strict=True))

    def output(i, j, f):
        return te.sum(x[i * stride + r, j * stride + s, c].astype(wide) * w[r, s, c, f].astype(wide), [r, s, c])

    func = te.create_prim_func([x, w, te.compute((rows, columns, features), output, "y")])
    a, b = (np.random.default_rng(0).integers(-9, 10, shape) for shape in shapes)
    windows = np.lib.stride_tricks.sliding_window_view(a, (taps, taps), (0, 1))[::stride, ::stride]
    return func, (a.astype(narrow), b.astype(narrow)), np.einsum("ijcrs,rscf->ijf", windows, b)


def workload(seed, symbolic):
    """A program, what `tune` needs to know of it, and a function that asserts that its kernel is right."""
    if seed % 3 == 0:
        func, arrays, result = layer(Random(seed))
        return func, {}, lambda kernel: np.testing.assert_array_equal(kernel(*arrays), result)
    if seed % 3 == 1:
        case = generate(seed, symbolic=symbolic)
        return read(case.model), {"inputs": case.feeds}, lambda kernel: assert_answers(kernel(**case.feeds), case)
    program = random_program(Random(seed))
    func, (args, want, error) = refcomp.parse(str(program)), program.example()
    sizes = {var.name: 3 for var in func.sizes}

    def assert_right(kernel):
        kernel(**args, **sizes)
        for name, array in args.items():
            np.testing.assert_allclose(array.astype(float), want[name].astype(float), 0, error)

    return func, {"sizes": sizes}, assert_right


def judge(seed, target):
    """Raises unless a seed's workload tunes. With no device, each task's default and one other are compiled."""
    absent = Machine(target).absent
    program, known, assert_right = workload(seed, not absent)
    tasks = refcomp.tuner.tasks(program, target, **known)
    assert all(task.size >= 1 for task in tasks)
    kind = "with choices" if any(task.size > 1 for task in tasks) else "with the default alone"
    if target == "cortex-m4":
        try:
            assert_right(refcomp.build(program, target))  # a model of symbolic sizes is compiled by its first call
            assert_right = workload(seed, True)[2]  # that call may have changed its arguments
        except refcomp.TargetError as error:
            if "float64" not in str(error):
                raise
            return "refused by build, for float64", ""
    if absent:
        for task in tasks:
            drawn = {name: Random(f"{seed}{name}").choice(choices) for name, choices in task.space.items()}
            assert all(refcomp.build(task.schedule(decisions), target).source for decisions in ({}, drawn))
        return f"compiled, {kind}", ""
    with tempfile.TemporaryDirectory() as folder, in_process(), warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning)
        tuning = refcomp.tune(tasks, target, len(tasks) + 2, folder, strategy="random", workers=1, seed=seed)
        assert not (faults := [x for x in tuning.trials if x.status != "ok"]), faults
        kernel = refcomp.build(program, target, work_dir=folder if tasks else None)
        assert_right(kernel)
        assert all(result.winner for result in tuning.results) and (not tasks or "tuned: " in kernel.report)
    return f"tuned, {kind}", ""


def main(argv=None):
    parser = campaign.arguments(__doc__)
    parser.add_argument("--count", type=int, default=1000, help="how many workloads (default: 1000)")
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: 0)")
    options = parser.parse_args(argv)
    seeds, failed = range(options.first, options.first + options.count), False
    for target in options.target or TARGETS:
        counts = Counter()
        results = campaign.outcomes(judge, [(seed, target) for seed in seeds], options.processes)
        for seed, (verdict, detail) in zip(seeds, results, strict=True):
            counts[verdict] += 1
            if verdict == "failed":
                print(f"FAILED --target {target} --first {seed} --count 1\n{detail}", flush=True)
        totals = "; ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
        print(f"{target}: of {len(seeds)} workloads from seed {options.first}, {totals}", flush=True)
        failed |= "failed" in counts
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

"""Builds generated models with awkward shapes. Each must give NumPy's answer, and the interpreter's bits."""

import sys
from collections import Counter

import ml_dtypes
import numpy as np
import onnx

import refcomp
from conformance import campaign
from conformance.awkward_models import generate
from conformance.runner import Machine, differences
from refcomp.frontend.onnx import read


def assert_answers(got, case):
    """An exact case must be equal. Another may be off by a few roundings, at the scale of its largest element."""
    assert (got.dtype, got.shape) == (case.want.dtype, case.want.shape), f"the output is {got.dtype}{got.shape}"
    got, want = got.astype(np.float64), case.want.astype(np.float64)
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    roundings = 4 if case.want.itemsize == 2 else 64  # the narrow floats are summed in float32
    error = 0 if case.exact else roundings * float(ml_dtypes.finfo(case.want.dtype).eps) * scale
    np.testing.assert_allclose(got, want, 0, error)


def judge(seed, target):
    """Raises unless a seed's model is right on a target. The verdict says where the code ran."""
    machine = Machine(target)
    case = generate(seed, symbolic=not machine.absent)
    kernel = refcomp.build(read(case.model), target)
    if machine.absent:
        assert kernel.source, "no code was generated"
        assert_answers(refcomp.build(kernel.program, "interp")(**case.feeds), case)
        return "compiled, and passed in the interpreter", ""
    assert_answers(kernel(**case.feeds), case)
    if not machine.interprets:
        rng = np.random.default_rng(seed)
        feeds = {name: (rng.normal(size=x.shape) * 3).astype(x.dtype) for name, x in case.feeds.items()}
        wrong = differences(kernel(**feeds), refcomp.build(kernel.program, "interp")(**feeds))
        assert not wrong.any(), f"it differs from the interpreter first at {np.argwhere(wrong)[0].tolist()}"
    return "passed", ""


def describe(seed):
    """A seed's model in ONNX's text form, with its weights as inputs."""
    case = generate(seed)
    graph = case.model.graph
    graph.input.extend(onnx.helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in graph.initializer)
    graph.ClearField("initializer")
    return f"{onnx.printer.to_text(graph)}\nfed: { {name: x.shape for name, x in case.feeds.items()} }"


def main(argv=None):
    parser = campaign.arguments(__doc__)
    parser.add_argument("--count", type=int, default=5000, help="how many models (default: 5000)")
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: 0)")
    options = parser.parse_args(argv)
    seeds, failed = range(options.first, options.first + options.count), False
    for target in options.target or ["cpu", "cuda"]:
        counts = Counter()
        results = campaign.outcomes(judge, [(seed, target) for seed in seeds], options.processes)
        for seed, (verdict, detail) in zip(seeds, results, strict=True):
            counts[verdict] += 1
            if verdict == "failed":
                print(f"FAILED --target {target} --first {seed} --count 1\n{describe(seed)}\n{detail}", flush=True)
        totals = "; ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
        print(f"{target}: of {len(seeds)} models from seed {options.first}, {totals}", flush=True)
        failed |= "failed" in counts
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

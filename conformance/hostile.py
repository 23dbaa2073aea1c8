"""Runs operators and rewritten patterns on hostile but valid data. Each output must be within its own error bound."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx

import refcomp
from conformance import campaign, hostile_operators, hostile_patterns
from conformance.bounds import SINGLE, Bounded
from conformance.hostile_data import Draft
from refcomp.frontend.onnx import read

FAMILIES = (*hostile_operators.FAMILIES, *hostile_patterns.FAMILIES)
DTYPES = tuple(map(np.dtype, (np.float32, np.float16, np.float32, ml_dtypes.bfloat16, np.float32)))
TIGHT = 1 / 16
TIGHT_SHARE = 0.9
"""A bound says little about an output whose terms cancel. This share must have one within `TIGHT` of the value."""
DRAWS = 200


@dataclass(frozen=True)
class Case:
    title: str
    model: onnx.ModelProto
    feeds: dict[str, np.ndarray]
    want: Bounded
    dtype: np.dtype


def tight(want: Bounded, dtype: np.dtype) -> np.ndarray:
    """The finite outputs whose bound is small beside their value, or is only that of an underflow."""
    underflow = 2 * max(float(ml_dtypes.finfo(dtype).smallest_subnormal), float(SINGLE.tiny))
    return np.isfinite(want.value) & (want.error <= np.maximum(TIGHT * np.abs(want.value), underflow))


def weakness(want: Bounded, dtype: np.dtype) -> str | None:
    """Why these bounds could let a wrong answer pass, if they could."""
    finite = np.isfinite(want.value)
    if not np.isfinite(want.error).all():
        return "an output has no finite bound"
    if 2 * finite.sum() < finite.size or not (want.error < TIGHT * np.abs(want.value))[finite].any():
        return "too few outputs are finite and distinct from zero"
    return "the bounds swamp too many values" if tight(want, dtype).sum() < TIGHT_SHARE * finite.sum() else None


def generate(seed: int, widens: bool = True) -> Case:
    """A seed's case, drawn again until its bounds have no weakness. With `widens`, float16 is float32 between nodes."""
    turn, place = divmod(seed, len(FAMILIES))
    family, dtype, rng = FAMILIES[place], DTYPES[turn % len(DTYPES)], np.random.default_rng(seed)
    for _ in range(DRAWS):
        draft = Draft(rng, dtype, np.float32 if widens and dtype == np.float16 else dtype)
        with np.errstate(all="ignore"):
            y = family(draft)
            want = y if draft.kept == dtype else y.rounded(dtype, 0.5)
        if not weakness(want, dtype):
            title = f"{family.__name__} in {dtype}, on {', '.join(draft.kinds) or 'its own'} data"
            return Case(title, draft.model(y, dtype), draft.feeds, want, dtype)
    raise AssertionError(f"{DRAWS} draws of {family.__name__} in {dtype} all have weak bounds")


def fault(got: np.ndarray, case: Case) -> str | None:
    """What is wrong with an answer, if anything. An output must be finite exactly where the exact one is."""
    want, bound = case.want.value, case.want.error
    if reason := weakness(case.want, case.dtype):
        return reason
    if (got.dtype, got.shape) != (case.dtype, want.shape):
        return f"the output is {got.dtype}{got.shape}, not {case.dtype}{want.shape}"
    got = got.astype(np.float64)
    with np.errstate(all="ignore"):
        gap = np.abs(got - want)
        wrong = np.where(np.isfinite(want), ~(gap <= bound), np.isfinite(got))
        worst = np.unravel_index(np.where(wrong, np.nan_to_num(gap / bound, nan=np.inf), -1).argmax(), want.shape)
    if not wrong.any():
        return None
    example = f"{list(map(int, worst))} is {got[worst]:.9g}, not {want[worst]:.9g} ± {bound[worst]:.2g}"
    return f"{wrong.sum()} of {wrong.size} outputs are wrong: {example}"


def judge(
    seed: int, target: str = "cpu", strict: bool = False, fast_math: bool = False
) -> tuple[str, str | Counter[str]]:
    """A verdict, and with it the fault or else counts of the outputs."""
    case = generate(seed, widens=target.startswith(("cpu", "llvm")) and not strict)
    kernel = refcomp.build(read(case.model), target, strict=strict, fast_math=fast_math)
    if reason := fault(kernel(**case.feeds), case):
        nodes = " ".join(node.op_type for node in case.model.graph.node)
        return "failed", f"{case.title}: {nodes} of {[x.shape for x in case.feeds.values()]}\n{reason}"
    return "passed", Counter(finite=np.isfinite(case.want.value).sum(), tight=tight(case.want, case.dtype).sum())


def main(argv: Sequence[str] | None = None) -> int:
    parser = campaign.arguments(__doc__)
    parser.add_argument("--count", type=int, default=5000, help="how many graphs (default: 5000)")
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: 0)")
    parser.add_argument("--family", choices=[each.__name__ for each in FAMILIES], help="only this family's seeds")
    level = parser.add_mutually_exclusive_group()
    level.add_argument("--strict", action="store_true", help="build with strict=True")
    level.add_argument("--fast-math", action="store_true", help="build with fast_math=True, which must fail")
    options = parser.parse_args(argv)
    seeds = range(options.first, options.first + options.count)
    seeds = [seed for seed in seeds if options.family in (None, FAMILIES[seed % len(FAMILIES)].__name__)]
    failed = not seeds
    for target in options.target or ["cpu"]:
        counts: Counter[str] = Counter()
        jobs = [(seed, target, options.strict, options.fast_math) for seed in seeds]
        for seed, (verdict, detail) in zip(seeds, campaign.outcomes(judge, jobs, options.processes), strict=True):
            counts[verdict] += 1
            if verdict == "failed":
                print(f"FAILED --target {target} --first {seed} --count 1: {detail}", flush=True)
            else:
                counts += detail
        print(
            f"{target}: of {len(seeds)} graphs from seed {options.first}, {counts['passed']} passed and "
            f"{counts['failed']} failed. Those that passed have {counts['finite']:,} finite outputs, and "
            f"{counts['tight'] / max(counts['finite'], 1):.2%} of these have a tight bound",
            flush=True,
        )
        failed |= counts["failed"] > 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

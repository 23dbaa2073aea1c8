"""Runs the entries of torch's OpInfo database through torch.compile, with no fallback: `python -m conformance.opinfo`.

An entry is right if every sample gives what eager does, and refused if refcomp names an operator that it lacks. The run
fails if any is wrong or crashes.
"""

import argparse
import copy
import random
import re
import sys
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial

import torch
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_flatten, tree_unflatten

import refcomp

LEAST_RIGHT = 500
"""Of all the float32 entries."""
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
ROUGH = re.compile(r"special\.bessel_[jy]|(special\.)?polygamma")
"""In float64, eager's own answers are off by up to 1e-6, as mpmath shows."""
HALVES = torch.float16, torch.bfloat16
UNDEFINED = re.compile(r"(new_)?empty|resize_")
"""Their results' elements are whatever the memory held."""
TIES = ("topk", "kthvalue", "mode")
"""Torch does not say which of several equal elements they give the index of."""
ORDER = ("crashed", "wrong", "refused", "right", "untraced")
"""An entry's verdict is the first of these that a sample has."""


def title(entry):
    return f"{entry.name}.{entry.variant_test_name}".rstrip(".")


def compiled(function, target):
    torch._dynamo.reset()
    options = {"fallback": False} | ({} if target == "cpu" else {"target": target})
    return torch.compile(function, backend="refcomp", fullgraph=True, dynamic=False, options=options)


def samples(entry, dtype, count, seed):
    torch.manual_seed(seed)
    every = list(entry.sample_inputs("cpu", dtype))
    return random.Random(f"{seed} {title(entry)}").sample(every, min(count, len(every)))


def defined(entry, sample, results):
    """The parts of an entry's results that have one right answer."""
    results = results[0] if entry.name in TIES else results
    if entry.name == "topk" and sample.args[3:] == (False,):  # in any order
        results = results.sort(sample.args[1]).values
    return tree_flatten(results)[0]


def agree(got, want, exact, least=0):
    """Eager may round a 16-bit float on the way, so an element may also lie between its and the `exact` answer."""
    tolerance = max(TOLERANCES.get(getattr(want, "dtype", torch.float32), 0), least)
    if getattr(want, "dtype", None) in HALVES and (got.dtype, got.shape) == (want.dtype, want.shape):
        exact = exact.to(want.dtype)
        between = got.clamp(torch.fmin(want, exact), torch.fmax(want, exact))
        want = torch.where(got.isnan() & (want.isnan() | exact.isnan()) | ~got.isnan(), between, want)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=min(tolerance, 1e-3), equal_nan=True)


def verdict(entry, sample, compile):
    """One of `ORDER`, and why."""
    leaves, tree = tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]

    def function(*given):
        rest = iter(given)
        first, args, kwargs = tree_unflatten([next(rest) if isinstance(x, torch.Tensor) else x for x in leaves], tree)
        return entry.op(first, *args, **kwargs)

    try:
        torch.manual_seed(0)
        want = function(*(eagers := copy.deepcopy(tensors)))
    except Exception as error:
        return "untraced", f"eager raises {error}"
    try:
        torch.manual_seed(0)
        got = compile(function)(*(ours := copy.deepcopy(tensors)))
    except Exception as error:
        inner = getattr(error, "inner_exception", error)
        if isinstance(inner, refcomp.Error) and not isinstance(inner, refcomp.CompilerBug | refcomp.Trap):
            is_named = re.search(r"\b(aten|prims|higher_order|torch)\S*\.\w", str(inner))
            return "refused" if is_named else "crashed", str(inner)
        is_ours = _passes_through_refcomp(inner) or _is_traceable(function, tensors)
        return "crashed" if is_ours else "untraced", repr(inner)
    exact = want
    if any(x.dtype in HALVES for x in tensors):
        with suppress(RuntimeError):  # its arguments name a 16-bit type
            exact = function(*(x.float() if x.dtype in HALVES else x for x in copy.deepcopy(tensors)))
    try:
        for results in zip(*(defined(entry, sample, y) for y in (got, want, exact)), strict=True):
            agree(*results, 1e-6 if ROUGH.match(entry.name) else 0)
        for results in zip(ours, eagers, eagers, strict=True):  # an operator may write its inputs
            agree(*results)
    except (AssertionError, TypeError, ValueError) as error:
        return "wrong", f"{error} for {sample.summary()}"
    return "right", ""


def _is_traceable(function, tensors):
    """Whether torch's own simplest back end runs it."""
    torch._dynamo.reset()
    with suppress(Exception):
        torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=False)(*copy.deepcopy(tensors))
        return True
    return False


def _passes_through_refcomp(error):
    frame, modules = error.__traceback__, []
    while frame:
        modules.append(frame.tb_frame.f_globals.get("__name__", ""))
        frame = frame.tb_next
    return any(name.startswith("refcomp.") for name in modules)


@torch.no_grad()
def run(entries, dtype, count, seed, compile):
    """Prints each entry that is not right, and gives how many there are of each kind."""
    totals = Counter()
    for entry in entries:
        found = []
        for sample in samples(entry, dtype, count, seed):
            found.append(verdict(entry, sample, compile))
            if ORDER.index(found[-1][0]) < ORDER.index("right"):
                break
        kind, why = min(found or [("untraced", "it has no sample")], key=lambda pair: ORDER.index(pair[0]))
        totals[kind] += 1
        if kind != "right":
            print(f"{kind:9}{title(entry)}: {' '.join(why.split())[:400]}", flush=True)
    return totals


def chosen(dtype, pattern):
    every = common_methods_invocations.op_db
    entries = [entry for entry in every if dtype in entry.supported_dtypes("cpu") and not UNDEFINED.match(entry.name)]
    return [entry for entry in entries if re.search(pattern, title(entry))]


def seedless(function, *args, **kwargs):
    return function(*args, **kwargs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, default=3, help="how many of each entry's, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-k", default="", help="a regular expression for the entries' names")
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    warnings.simplefilter("ignore")
    common_methods_invocations.wrapper_set_seed = seedless  # dynamo cannot trace the original
    totals = run(
        chosen(dtype, options.k), dtype, options.samples, options.seed, partial(compiled, target=options.target)
    )
    print(", ".join(f"{totals[kind]} {kind}" for kind in ORDER))
    too_few = dtype is torch.float32 and not options.k and totals["right"] < LEAST_RIGHT
    sys.exit(bool(totals["wrong"] or totals["crashed"] or too_few))


if __name__ == "__main__":
    main()

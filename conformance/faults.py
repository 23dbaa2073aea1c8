"""Plants one small fault in each of many programs, and holds `verify`'s verdicts against full runs of both.

A fault is a wrong bound, index, constant or comparison. Some change nothing, so a verdict of "equal" is right only if
full runs agree on inputs and sizes that are chosen with knowledge of the fault. A witness must show its difference.
"""

import random
import re
import sys
from collections import Counter
from functools import partial
from itertools import count

import numpy as np

import refcomp
from conformance import campaign
from conformance.kernels import KERNELS
from conformance.random_programs import random_program
from refcomp.spec.access import reads_memory
from refcomp.spec.addresses import shape_at
from refcomp.spec.dtypes import BOOL, INDEX
from refcomp.spec.expr import Const, Load, Op, const, op, sizes_in, variables
from refcomp.spec.ir import Axis, For, If, Store
from refcomp.spec.node import map_children, walk
from refcomp.spec.validity import validate

MOST_UNDECIDED = 0.02
LARGE = 1 << 17
"""A func whose parameters hold more elements runs compiled."""
SWAPS = {"lt": ["le"], "le": ["lt"], "gt": ["ge"], "ge": ["gt"], "eq": ["ge", "le"], "ne": ["lt"]}
SWAPS |= {"min": ["max"], "max": ["min"]}


def far(rng, extent):
    """A place along an axis. Where its extent is a size, that may be well past any small one."""
    if isinstance(extent, Const):
        return rng.randrange(max(extent.value, 1))
    return rng.choice([n for n in (1, 3, 9, 100, 128, 255, 700, 1500) if n < sizes_in(extent)[0].bound])


def bound(node, rng):
    """A loop is an iteration short or long, is cut off, or skips one."""
    if not isinstance(node, For) or any(not var.is_size for var in variables(node.extent)):
        return None
    place = far(rng, node.extent)
    extents = node.extent - 1, node.extent - 1, node.extent + 1, op("min", node.extent, place + 1)
    skipping = node.but(body=(If(op("ne", node.var, place), node.body),))
    return rng.choice([*(node.but(extent=extent) for extent in extents), skipping, skipping]), place


def index(node, rng):
    """An index is off by one, everywhere or in one place, or it wraps. Most stay in bounds."""
    if not isinstance(node, Load | Store) or not (axes := [at for at, x in enumerate(node.indices) if variables(x)]):
        return None
    at = rng.choice(axes)
    old, extent = node.indices[at], node.buffer.shape[at]
    place = far(rng, extent)
    once = op("select", op("eq", old, place), op("max", old - 1, 0), old)
    new = rng.choice([op("max", old - 1, 0), op("min", old + 1, extent - 1), old + 1, old % (place + 1), once, once])
    return node.but(indices=(*node.indices[:at], new, *node.indices[at + 1 :])), place


def constant(node, rng):
    """A constant that meets data is a little off, or a value gets a clamp far out."""
    if isinstance(node, Store) and node.value.dtype is not BOOL and rng.random() < 0.3:
        limit = min(rng.choice([100, 1000, 65504, 10**6]), node.value.dtype.highest - 1, 10**6)
        limit = min(limit, 1000) if node.value.dtype.bytes == 2 else limit
        return node.but(value=op("min", node.value, limit)), limit
    if not isinstance(node, Const) or node.dtype in (INDEX, BOOL) or not np.isfinite(node.value):
        return None
    if node.dtype.is_int:
        near = [x for x in (node.value - 1, node.value + 1) if node.dtype.lowest <= x <= node.dtype.highest]
        return const(rng.choice(near), node.dtype), 0
    new = node.value * rng.choice([1.01, 0.998, 1.00001, 2, -1]) if node.value else rng.choice([1e-6, -1e-3, 1])
    return const(new, node.dtype), 0


def comparison(node, rng):
    """A comparison takes ties the other way, or a maximum is a minimum. One of indices may have another limit."""
    if not isinstance(node, Op) or node.name not in SWAPS:
        return None
    if node.args[0].dtype is INDEX and not reads_memory(node) and rng.random() < 0.4:
        return node.but(args=(node.args[0], node.args[1] + rng.choice([-1, 1]))), 0
    return node.but(name=rng.choice(SWAPS[node.name])), 0


FAULTS = bound, index, constant, comparison


def _changed(func, change):
    """`func` after `change(number, node)` on each node that runs, by its number in program order."""
    numbers = count()

    def visit(node):
        if isinstance(node, Axis):  # its extent means nothing
            return node
        new = change(next(numbers), node)
        return map_children(node, visit) if new is None else new

    return map_children(func, visit)


def planted(seed):
    """A program, that with one fault, the fault's kind, and a number that has to do with the fault."""
    rng, fault = random.Random(seed), FAULTS[seed % len(FAULTS)]
    while True:
        right = refcomp.parse(rng.choice(KERNELS)(rng) if rng.random() < 0.6 else str(random_program(rng)))
        options = []
        _changed(right, lambda at, node, options=options: options.append((at, fault(node, rng))))
        if not (options := [(at, *found) for at, found in options if found]):
            continue
        place, new, hint = rng.choice(options)
        wrong = _changed(right, lambda at, _, place=place, new=new: new if at == place else None)
        try:
            validate(wrong)
        except refcomp.InvalidProgram:
            continue
        if wrong != right and has_results(right):
            return right, wrong, fault.__name__, hint


def has_results(func):
    """Whether a func runs to its end on zeros, and has something to write."""
    sizes = {var.name: min(3, var.bound) for var in func.sizes}
    if not any(all(shape_at(param, sizes)) for param in func.outputs):
        return False
    arrays = [np.zeros(shape_at(param, sizes), param.dtype.numpy) for param in func.params]
    return not isinstance(Runner(func)(arrays, sizes), Exception)


class Runner:
    """Runs a func whole, and never through the gate: a small one in the interpreter, and a large one compiled."""

    def __init__(self, func):
        self.func, self.kernels = func, {}

    def __call__(self, arrays, sizes, traps=False):
        target = "cpu" if sum(array.size for array in arrays) > LARGE and not traps else "interp"
        arrays = [array.copy() for array in arrays]
        try:
            if target not in self.kernels:
                self.kernels[target] = refcomp.build(self.func, target, strict=True)
            self.kernels[target](*arrays, **sizes)
        except (refcomp.Trap, refcomp.InvalidProgram) as error:
            return error
        return arrays


def _draw(rng, shape, dtype, style, literals):
    values = (
        rng.standard_normal(shape) * 3,
        rng.integers(-2, 3, shape),
        rng.integers(0, 2, shape),
        rng.integers(-16, 17, shape) / 8,
        rng.choice(literals, shape),
        rng.choice(literals, shape) * rng.choice([0.5, 1, 1.5, 2, 4], shape),
        rng.standard_normal(shape) * 10.0 ** rng.integers(-8, 9),
        np.abs(rng.standard_normal(shape)) * rng.choice([-1, 1]) * 10.0 ** rng.integers(0, 7),
    )[style % 8]
    if not dtype.is_float:
        return np.asarray(np.rint(values).astype(np.int64)).astype(dtype.numpy)
    most = float(np.finfo(dtype.numpy).max)  # only values that the parameter can hold, though in float64
    return np.asarray(np.clip(values, -most, most)).astype(dtype.numpy).astype(np.float64)


def full_runs_differ(right, wrong, hint):
    """A description of an input on which full runs differ, or None. They are in float64, so that rounding is slight."""
    funcs = [refcomp.parse(re.sub(r"float(16|32)", "float64", str(func))) for func in (right, wrong)]
    numbers = {x.value for x in walk(funcs) if isinstance(x, Const) and x.dtype is not INDEX and abs(x.value) < 1e30}
    literals = [sign * x + step for x in {*numbers, hint} for sign in (1, -1) for step in (0, 0, -1, 1)]
    runners, rng = [Runner(func) for func in funcs], np.random.default_rng(1)
    aims = [0, 1, 2, 3, 7, 16, 33, *[hint + step for step in (0, 1, 2, 40) if hint < 2000]]
    large = any(np.prod(shape_at(x, {var.name: 1 for var in right.sizes})) > LARGE / 4 for x in right.params)
    agree = partial(_agree, overflows=any(isinstance(x, Op) and x.name == "exp" for x in walk(funcs)))
    for trial in range(16 if large else 88):
        sizes = {var.name: min(max(aims[trial % len(aims)], var.least), var.bound) for var in funcs[0].sizes}
        sizes |= {str(name): int(rng.integers(1, 9)) for name in rng.permutation(list(sizes))[1:]}
        arrays = [_draw(rng, shape_at(x, sizes), x.dtype, trial, literals) for x in right.params]
        ours, theirs = (runner(arrays, sizes) for runner in runners)
        trapped = [isinstance(result, Exception) for result in (ours, theirs)]
        if trapped[0] != trapped[1] or not (any(trapped) or all(map(agree, ours, theirs))):
            return f"trial {trial}, at the sizes {list(sizes.values())}"
    return None


def _agree(ours, theirs, overflows):
    """Over the reals an exponential never `overflows`, so a softmax is right whatever it subtracts."""
    if ours.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    if overflows and not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return True
    slack = 1e-11 * np.abs(ours[np.isfinite(ours)]).max(initial=0)
    return np.allclose(ours, theirs, rtol=0, atol=slack, equal_nan=True)


def shows(witness, right, wrong):
    """Whether full runs on a witness's inputs differ where it says."""
    arrays = list(witness.inputs.values())
    ours, theirs = (Runner(func)(arrays, dict(witness.sizes), bool(witness.trap)) for func in (right, wrong))
    if witness.trap or isinstance(ours, Exception) or isinstance(theirs, Exception):
        return isinstance(ours, Exception) != isinstance(theirs, Exception)
    at = list(witness.inputs).index(witness.buffer)
    return ours[at][witness.index].tobytes() != theirs[at][witness.index].tobytes()


def judge(seed):
    """What `verify` said of a seed's fault, or "failed" if full runs show that to be wrong."""
    right, wrong, kind, hint = planted(seed)
    verdict = refcomp.verify(right, wrong)
    detail = f"{kind}: {verdict}\n{right}\n{wrong}"
    with np.errstate(all="ignore"):
        if verdict and (found := full_runs_differ(right, wrong, hint)):
            return "failed", f"full runs differ in {found}\n{detail}"
        if verdict.witness and "floats' own precision" in verdict.how:
            return "different, by less than rounding", detail
        if verdict.witness and not shows(verdict.witness, right, wrong):
            return "failed", f"the witness shows nothing\n{detail}"
    return "equal, as full runs confirm" if verdict else verdict.status, detail


def main(argv=None):
    parser = campaign.arguments(__doc__)
    parser.add_argument("--count", type=int, default=1000, help="how many faults (default: 1000)")
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: 0)")
    options = parser.parse_args(argv)
    if options.target:
        parser.error("verify has no target")
    seeds, counts = range(options.first, options.first + options.count), Counter()
    results = campaign.outcomes(judge, [(seed,) for seed in seeds], options.processes)
    for seed, (verdict, detail) in zip(seeds, results, strict=True):
        counts[verdict] += 1
        if verdict in ("failed", "undecided"):
            print(f"{verdict.upper()} --first {seed} --count 1\n{detail}", flush=True)
    totals = "; ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    print(f"of {len(seeds)} faults from seed {options.first}, {totals}")
    return int("failed" in counts or counts["undecided"] > MOST_UNDECIDED * len(seeds))


if __name__ == "__main__":
    sys.exit(main())

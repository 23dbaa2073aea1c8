"""Takes random steps on random programs. Each must be refused clearly, or else keep the result on the target."""

import json
import random
import re
import sys
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

import refcomp
from conformance import campaign
from conformance.random_programs import Program, random_program, simplifications
from conformance.random_steps import steps
from conformance.runner import Machine
from refcomp.schedule.invariants import INVARIANTS
from refcomp.schedule.pipelining import PRODUCER
from refcomp.schedule.schedule import PRIMITIVES
from refcomp.spec.addresses import shape_at
from refcomp.spec.ir import Call, statements

GENERAL_RULES = {"argument", "safe_step", *(invariant.name for invariant in INVARIANTS)}
"""The rules that may refuse a step whose primitive does not list them."""
REFUSAL = re.compile(r"line 1: (\w+)\(.*\) needs .+ \(rule (\w+)\)\n(    .+\n){1,7}  \S.+\n  \S.+")
"""The rule, then the place, the witness and the remedy, in ten lines at most."""


@dataclass
class Trial:
    """A program, the lines that were tried on it, and what came of them."""

    program: Program
    target: str
    lines: list = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)
    """How often each primitive was tried and accepted."""
    layouts: list = field(default_factory=list)
    """Each parameter that was given a new shape, with the line that did it."""
    verdict: str = ""
    fault: str = ""
    detail: str = ""

    def run(self, lines, thorough=True):
        """Take the lines that `lines(sch)` gives, and check the outcome. Any exception is a fault.

        Every step and pass is replayed. A `thorough` run also loads the trace back, and compiles the lowered func.
        """
        try:
            self.sch = refcomp.Schedule(refcomp.parse(str(self.program)), seed=0)
            for line in lines(self.sch):
                self.lines.append(line)
                self._take(line)
            if thorough:
                self._load_trace()
            self.verdict = self._build(thorough)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            self.fault = f"{type(error).__name__} in {place.name}"
            if isinstance(error, refcomp.CompilerBug):
                self.fault += ": " + re.match(r"[\w ]*", str(error))[0]
            self.verdict, self.detail = "failed", "".join(traceback.format_exception(error, limit=-4))
        return self

    def _take(self, line):
        names = re.findall(r"sch\.(\w+)", line)
        self.counts.update(("tried", name) for name in names)
        params = self.sch.func.params
        try:
            self.sch.run(line)
        except refcomp.ScheduleError as refusal:
            parts = REFUSAL.fullmatch(str(refusal))
            assert parts, f"this refusal is not in the usual form:\n{refusal}"
            primitive = PRIMITIVES[parts[1]]
            needs = {need.name for each in (primitive, *primitive.made_of) for need in each.needs}
            assert refusal.rule in needs | GENERAL_RULES, f"the primitive does not list this rule:\n{refusal}"
            names = names[names.index(parts[1]) + 1 :]
        self.counts.update(("accepted", name) for name in names)
        self.layouts += [(new, line) for old, new in zip(params, self.sch.func.params, strict=True) if old != new]

    def _example(self):
        """The program's example, with each parameter in the layout that the steps have asked for."""
        args, want, error = self.program.example()
        for param, line in self.layouts:
            index_map, pad = eval(line, {"sch": SimpleNamespace(transform_layout=lambda *given: (*given, None)[2:4])})
            pad = pad if param in self.sch.func.outputs else None
            for arrays, fill in (args, 0), (want, pad or 0):
                old, new = arrays[param.name], np.full(shape_at(param, {"n": 3}), fill, param.dtype.numpy)
                for at in np.ndindex(old.shape):
                    new[index_map(*at)] = old[at]
                arrays[param.name] = new
        return args, want, error

    def _load_trace(self):
        trace = self.sch.trace
        for text in str(trace), trace.to_json():
            (again := refcomp.Schedule(trace.start, replay=False)).run(text)
            assert again.func == self.sch.func, f"this trace loads back as another func:\n{text}"

    def _build(self, thorough):
        machine = Machine(self.target)
        try:
            if thorough:
                kernel = machine.build(self.sch)
            else:
                kernel = refcomp.build(refcomp.lower(self.sch, self.target, check=True), "interp")
        except (refcomp.TargetError, refcomp.ScheduleError) as error:
            if not self._may_decline(error):
                raise
            self._compare(refcomp.build(self.sch, "interp"))
            return "declined by the target, and right in the interpreter"
        self._compare(kernel)
        if not thorough:
            return "lowered, and right in the interpreter"
        return "compiled, and right in the interpreter" if machine.absent else "compiled, run and right"

    def _may_decline(self, error):
        """A pipeline is proved again when lowered. A target may lack what a call, fragment or producer needs."""
        if isinstance(error, refcomp.ScheduleError):
            return error.rule == "pipeline"
        if self.target.startswith("cuda") and PRODUCER in str(self.sch.func):
            return True
        return any(isinstance(stmt, Call) for stmt in statements(self.sch.func)) or "wmma" in str(self.sch.func)

    def _compare(self, kernel):
        args, want, error = self._example()
        kernel(**args, **{"n": 3} if self.layouts and self.sch.func.sizes else {})
        for name in want if error < np.inf else ():
            np.testing.assert_allclose(args[name], want[name], 0, error, err_msg=f"{name} is wrong")

    def case(self, name):
        """The trial as a conformance case. What it wants comes from Python's own loops."""
        args, want, error = self._example()
        text = "\n".join(self.lines)
        lines = ["[[case]]", f'name = "{name}"', f"program = '''\n{self.program}'''", f"steps = '''\n{text}\n'''"]
        lines += [f'targets = ["interp", "{self.target}"]', "must_accept = false", "rtol = 0"]
        lines += [f"atol = {error}"] * bool(error)
        want = {name: array for name, array in want.items() if (array != args[name]).any()}
        for table, arrays in ("args", args), ("want", want):
            for name, array in arrays.items():
                data = json.dumps(array.ravel().tolist()).replace("NaN", "nan").replace("Infinity", "inf")
                lines.append(f"{table}.{name} = {{ shape = {list(array.shape)}, data = {data} }}")
        return "\n".join(lines)


def generate(seed, target, thorough=True):
    """The trial of a seed. Seven in eight on cuda get steps meant for a GPU, and so does one in eight elsewhere."""
    rng = random.Random(seed)
    program = random_program(rng)
    gpu = seed % 8 != 0 if Machine(target).target.name == "cuda" else seed % 8 == 1
    return Trial(program, target).run(lambda sch: steps(sch, rng, gpu, program.family, parameters=True), thorough)


def shrink(trial, keeps, seconds=30):
    """A trial with fewer lines and a simpler program, of which `keeps` is still true."""
    deadline = time.process_time() + seconds

    def smaller(program, lines, thorough):
        nonlocal trial
        if time.process_time() >= deadline:
            return False
        if kept := keeps(other := Trial(program, trial.target).run(lambda _: lines, thorough)):
            trial = other
        return kept

    thorough, before = not smaller(trial.program, trial.lines, False), None
    while before is not trial:
        before = trial
        for at in reversed(range(len(trial.lines))):
            smaller(trial.program, trial.lines[:at] + trial.lines[at + 1 :], thorough)
        for change in simplifications(trial.program.recipe):
            if str(program := Program(change(trial.program.recipe))) != str(trial.program):
                smaller(program, trial.lines, thorough)
    return trial


def judge(seed, target, thorough=True, seconds=30):
    """A seed's verdict, with its counts of steps or, if it fails, its shrunk case."""
    trial = generate(seed, target, thorough)
    if not trial.fault:
        return trial.verdict, trial.counts
    small = shrink(trial, lambda other: other.fault == trial.fault, seconds)
    return "failed", f"{small.detail}\n{small.case(f'seed_{seed}')}"


def table(counts):
    """The share of steps accepted, for each primitive."""
    rows = [(name, counts["tried", name], counts["accepted", name]) for name in PRIMITIVES]
    rows.append(("all", sum(row[1] for row in rows), sum(row[2] for row in rows)))
    lines = [f"{name:26}{tried:8}{accepted:10}{accepted / max(tried, 1):7.0%}" for name, tried, accepted in rows]
    return "\n".join([f"{'primitive':26}{'tried':>8}{'accepted':>10}{'share':>7}", *lines])


def main(argv=None):
    parser = campaign.arguments(__doc__)
    parser.add_argument("--count", type=int, default=20000, help="how many, for all targets (default: 20000)")
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: 0)")
    parser.add_argument("--thorough", type=float, default=1, help="the share to compile and reload (default: 1)")
    parser.add_argument("--shrink", type=float, default=30, help="the seconds to spend on a failure (default: 30)")
    options = parser.parse_args(argv)
    targets, seeds = options.target or ["cpu", "cuda"], range(options.first, options.first + options.count)
    lots = {seed: random.Random(f"turn {seed}") for seed in seeds}
    jobs = [(seed, lot.choice(targets), lot.random() < options.thorough, options.shrink) for seed, lot in lots.items()]
    verdicts, counts, outcomes = Counter(), Counter(), campaign.outcomes(judge, jobs, options.processes)
    for (seed, target, *_), (verdict, detail) in zip(jobs, outcomes, strict=True):
        verdicts[target, verdict] += 1
        if verdict == "failed":
            print(f"FAILED --target {target} --first {seed} --count 1\n{detail}\n", flush=True)
        else:
            counts += detail
    print(table(counts), f"\nOf {len(seeds)} schedules from seed {options.first}:", sep="\n")
    print("\n".join(f"  {target}: {count} {verdict}" for (target, verdict), count in sorted(verdicts.items())))
    return int(any(verdict == "failed" for _, verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())

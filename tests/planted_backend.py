"""A back end whose quickest kernels are faulty. It interprets, and reports a planted time for each kind of kernel.

The target "planted wrong crash" offers an honest kernel first, then the kinds that it names, then a quicker honest one.
"""

import os
import signal
import threading
from pathlib import Path

import numpy as np

from refcomp.interp.backend import InterpBackend, Interpreted
from refcomp.spec.backend import Executable, Scheduled, Target
from refcomp.spec.expr import Op
from refcomp.spec.node import rewrite


def install(folder):
    """Make it an entry point for any process with `folder` on its path."""
    (info := Path(folder, "planted-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: planted\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[refcomp.backends]\nplanted = planted_backend:BACKEND\n")
    Path(folder, "planted_backend.py").write_text(Path(__file__).read_text())


class Planted(Executable):
    source = ""

    def __init__(self, plan):
        self.honest, self.kind, self.calls = Interpreted(plan, ()), dict(plan.steps[0].func.annotations)["kind"], 0

    def __call__(self, arguments, sizes):
        self.calls += 1
        if self.kind == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.kind == "hang":
            threading.Event().wait()
        if self.kind == "nothing" or (self.kind == "once" and self.calls > 1):
            return
        self.honest(arguments, sizes)
        if self.kind in ("wrong", "scribble"):
            spoiled = arguments[-1 if self.kind == "wrong" else 0].reshape(-1)
            spoiled[spoiled.size // 3] = np.nextafter(spoiled[spoiled.size // 3], np.float32(np.inf))

    def step_seconds(self, arguments, sizes):
        self(arguments, sizes)
        if self.kind.isdecimal():
            return [0.6 + int(self.kind) / 1e4]
        return [{"honest": 1.0, "quicker": 0.5, "lucky": 0.1 if arguments[0].min() < 0 else 2.0}.get(self.kind, 0.01)]


class PlantedBackend(InterpBackend):
    interprets = False  # so that it gets rules and records, as a compiling back end does

    def target(self, spelling):
        return Target(spelling) if spelling.split()[:1] == ["planted"] else None

    def hardware(self, target, threads):
        return os.environ.get("PLANTED_HARDWARE", "a planted machine")

    def schedule(self, func, target, options):
        kinds = target.name.split()[1:]
        kind = options.knob("kind", kinds[1:] if "only" in kinds else ["honest", *kinds, "quicker"])
        if kind == "many":
            kind = str(options.knob("number", range(2000)))
        if kind == "raise":
            raise ZeroDivisionError("the rule aborts")
        if kind == "misscheduled":
            func = rewrite(func, lambda x: x.but(name="sub") if isinstance(x, Op) and x.name == "add" else None)
        return Scheduled(func.but(annotations=(("kind", kind),)))

    def compile(self, plan, constants, target, threads, cache):
        return Planted(plan)


BACKEND = PlantedBackend()

"""Search for faster schedules, and keep the winners in a folder that --work-dir then gives to other commands."""

from __future__ import annotations

import argparse
from importlib.util import find_spec

import refcomp
from refcomp.support.drafts import writing
from refcomp.support.errors import Error
from refcomp.support.extras import lacking
from refcomp.tools.cli import common
from refcomp.tools.cli.inputs import add_workload, read_workload
from refcomp.tools.cli.outputs import require_place


def configure(parser: argparse.ArgumentParser) -> None:
    add_workload(parser)
    parser.add_argument("--trials", type=int, default=64, metavar="N", help="the total, with those already recorded")
    parser.add_argument("--strategy", choices=("evolution", "random"), default="evolution")
    parser.add_argument("--timeout", type=float, default=60, metavar="S", help="when a stage of a trial counts as hung")
    parser.add_argument("--workers", metavar="N|ADDRESS", help="how many local processes, or a Dask scheduler")
    parser.add_argument("--hardware", metavar="TEXT", help="use the cluster's workers whose hardware contains this")
    parser.add_argument("--plot", metavar="FILE", help="draw the best cost by trial, as .svg, .png or .pdf")


def main(options: argparse.Namespace) -> int:
    if options.trace or not options.work_dir:
        raise Error("tune needs --work-dir FOLDER for its records, and takes no --trace")
    if options.plot and not options.plot.lower().endswith((".svg", ".png", ".pdf")):
        raise Error(f"--plot takes a file that ends in .svg, .png or .pdf, not {options.plot}")
    if options.plot and not find_spec("matplotlib"):
        raise Error(lacking("a plot", "tune"))
    require_place(options, options.plot)
    work = read_workload(options)
    given = common.keywords(options, "trials work_dir strategy threads timeout hardware seed")
    sizes = common.read_sizes(options, work.interface.sizes)
    inputs = {name: array for name, array in work.arrays.items() if name not in work.drawn}  # the tuner draws its own
    workers = int(options.workers) if (options.workers or "").isdecimal() else options.workers
    tuning = refcomp.tune(work.program, sizes=sizes, inputs=inputs, workers=workers, **given)
    if options.json:
        tasks = [
            {"name": x.task.name, "calls": x.task.calls, "default": x.default_cost, "best": x.cost}
            | {"decisions": x.winner and x.winner.decisions, "trials": [trial.status for trial in x.trials]}
            for x in tuning.results
        ]
        common.print_json(hardware=tuning.hardware, unit=tuning.unit, tasks=tasks)
    else:
        print(tuning)
    if options.plot:
        with writing(options.plot) as (stream,):
            tuning.plot(stream.name)
    return int(any(x.winner is None for x in tuning.results))

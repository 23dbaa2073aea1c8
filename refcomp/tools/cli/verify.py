"""Say whether two programs compute the same thing."""

from __future__ import annotations

import argparse

import refcomp
from refcomp.tools.cli.common import print_json, read_program
from refcomp.tools.cli.outputs import require_place, save_arrays

UNDECIDED = 3
"""The exit status when the programs were shown neither equal nor different."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", help="a TVMScript file or an ONNX model")
    parser.add_argument("second", help="another, with the same parameters")
    parser.add_argument("--function", metavar="NAME", help="the function to compare, in files that have several")
    parser.add_argument("--exact", action="store_true", help="fail unless the bits agree too")
    parser.add_argument("-o", "--output", metavar="FILE", help="if they differ, save inputs that show it as .npz")


def main(options: argparse.Namespace) -> int:
    require_place(options, options.output)
    verdict = refcomp.verify(*(read_program(path, options.function) for path in (options.first, options.second)))
    witness = verdict.witness
    if witness and options.output:
        save_arrays(options.output, witness.inputs)
    if options.json:
        found = witness and {
            **{name: getattr(witness, name) for name in ("buffer", "index", "count", "trap")},
            "values": list(map(str, witness.values)),
            "sizes": dict(witness.sizes),
        }
        fields = {name: getattr(verdict, name) for name in ("status", "equal", "exact", "sampled", "how")}
        print_json(**fields, witness=found)
    else:
        print(verdict)
    if verdict.status == "undecided":
        return UNDECIDED
    return int(not verdict or (options.exact and not verdict.exact))

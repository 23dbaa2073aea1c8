"""Export a model as an object file, a C header and an example main.c, or save it as one .refcomp file."""

from __future__ import annotations

import argparse
import re
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import refcomp
from refcomp.driver.interface import Interface
from refcomp.frontend import MAX_TFLITE_BYTES
from refcomp.spec.graph import Graph
from refcomp.support import progress
from refcomp.support.errors import Error, TargetError
from refcomp.tools.cli.common import add_program, keywords, print_json, read_program, read_sizes, with_trace
from refcomp.tools.cli.inputs import read_workload
from refcomp.tools.cli.outputs import require_apart, require_place
from refcomp.tools.exporting import at_sizes, exported, function_name, placed, require_exportable, write

if TYPE_CHECKING:
    from refcomp.jit_cpu.export import Array

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def _byte_count(text: str) -> int:
    if not (found := re.fullmatch(r"(\d{1,15}) ?([kmg]?)i?b?", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 65536, 64K or 1M")
    return int(found[1]) * _UNITS[found[2]]


def configure(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    parser.add_argument("-o", "--output", required=True, metavar="PATH", help="a folder, or a file named *.refcomp")
    parser.add_argument(
        "-i", "--input", action="append", default=[], metavar="[NAME=]FILE", help="inputs to call it on"
    )
    parser.add_argument("--name", help="what the files and the C function are called (default: as the model's file)")
    parser.add_argument("--ram", type=_byte_count, metavar="BYTES", help="refuse a model that needs more, such as 64K")
    parser.add_argument("--flash", type=_byte_count, metavar="BYTES", help="refuse a model that needs more")


def _with_quantization(arrays: list[Array], file: Path) -> list[Array]:
    """The arguments, with the scales and zero points that a TFLite model gives them and its graph does not keep."""
    if not file.is_file() or file.stat().st_size > MAX_TFLITE_BYTES or (data := file.read_bytes())[4:8] != b"TFL3":
        return arrays
    from refcomp.frontend.tflite import quantization  # it needs the arm extra

    found = quantization(data, [array.name for array in arrays])
    return [array._replace(quantization=pair) for array, pair in zip(arrays, found, strict=True)]


def _ranges(options: argparse.Namespace) -> dict[str, list[range]]:
    """The values of each --size, which for a saved kernel is N or FIRST:LAST, and may be repeated."""
    found: dict[str, list[range]] = {}
    for item in options.size:
        if not (parts := re.fullmatch(r"(.+)=(\d{1,18})(?::(\d{1,18}))?", item)):
            raise Error(f"--size takes NAME=N or NAME=FIRST:LAST, not {item!r}")
        found.setdefault(parts[1], []).append(range(int(parts[2]), int(parts[3] or parts[2]) + 1))
    return found


def _save(options: argparse.Namespace) -> int:
    if any(value is not None for value in (options.name, options.ram, options.flash)):
        raise Error("--name, --ram and --flash are for exported C, not for a .refcomp file")
    require_place(options, options.output)
    sizes = {name: chain(*ranges) for name, ranges in _ranges(options).items()}
    work = read_workload(argparse.Namespace(**vars(options) | {"size": [], "seed": 0})) if options.input else None
    program = work.program if work else read_program(options.program, options.function, options.tensor)
    if isinstance(program, Graph) and Path(options.program).suffix.lower() in (".onnx", ".onnxtxt"):
        from refcomp.frontend.onnx.model import Model  # the onnx package is slow to import

        program = program.model or Model(options.program)  # which has what a session needs, as a graph does not
    with progress.doing("building"):
        kernel = refcomp.build(with_trace(program, options), **keywords(options, "work_dir"))
        if work:
            kernel(**work.arrays, **work.named_sizes)
        kernel.save(options.output, sizes or None)
    if options.json:
        print_json(files=[options.output])
    else:
        print(f"wrote {options.output}")
    return 0


def main(options: argparse.Namespace) -> int:
    if options.output.lower().endswith(".refcomp"):
        return _save(options)
    if options.input:
        raise Error("--input is for a .refcomp file; exported C takes its shapes from --size")
    require_exportable(options.target)
    name = function_name(options.name or Path(options.program).stem)
    program = read_program(options.program, options.function, options.tensor)
    sizes = read_sizes(options, Interface.of(program).sizes)
    with progress.doing("exporting"):
        program = at_sizes(program, sizes, "--size {}=N")
        kernel = refcomp.build(with_trace(program, options), threads=1, **keywords(options, "work_dir"))
        result = exported(program, kernel, name, sizes, partial(_with_quantization, file=Path(options.program)))
    lines = []
    for label, parts, limit in (("flash", result.flash, options.flash), ("RAM", result.ram, options.ram)):
        total, detail = sum(parts.values()), ", ".join(f"{part} {size:,}" for part, size in parts.items())
        if limit is not None and total > limit:
            raise TargetError(f"{name} needs {total:,} bytes of {label} ({detail}), but --{label.lower()} is {limit:,}")
        lines.append(f"{label}: {total:,} bytes ({detail})")
    files = placed(result, folder := Path(options.output))
    if folder / "main.c" not in files:
        lines.append(f"kept {folder / 'main.c'}, which was edited")
    require_apart(options, *files)
    write(files)
    written = list(map(str, files))
    if options.json:
        print_json(files=written, function=f"{name}_run", flash=result.flash, ram=result.ram)
    else:
        print(f"wrote {', '.join(written)}", *lines, sep="\n")
    return 0

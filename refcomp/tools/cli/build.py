"""Export a model as an object file, a C header and an example main.c, or save it as one .refcomp file."""

from __future__ import annotations

import argparse
import re
import zlib
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import refcomp
from refcomp.driver.backends import find_target
from refcomp.driver.interface import Interface
from refcomp.frontend import MAX_TFLITE_BYTES
from refcomp.spec.addresses import shape_at
from refcomp.spec.expr import Const
from refcomp.spec.graph import Graph, Program, trace
from refcomp.spec.ir import Func
from refcomp.support import progress
from refcomp.support.drafts import writing
from refcomp.support.errors import Error, TargetError
from refcomp.tools.cli.common import add_program, keywords, print_json, read_program, read_sizes, with_trace
from refcomp.tools.cli.inputs import read_workload
from refcomp.tools.cli.outputs import require_apart, require_place

if TYPE_CHECKING:
    from refcomp.jit_cpu.export import Array
    from refcomp.jit_cpu.runtime.executable import Compiled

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


def _at_sizes(program: Program, sizes: Mapping[str, int]) -> Graph:
    """The one graph of fixed shapes that a graph or a model has at some sizes."""
    source = getattr(program, "model", None) or program
    if isinstance(source, Graph):
        return source.like(*trace(source, sizes={var: Const(sizes[var.name]) for var in source.sizes}))
    from refcomp.frontend.onnx.model import Model  # the onnx package is slow to import

    if not isinstance(source, Model) or not (graph := source.at(sizes)):
        raise Error("this model has shapes that depend on the values of its inputs, so it is not one C function")
    return graph


def _compile(
    program: Func | Program, sizes: Mapping[str, int], options: argparse.Namespace
) -> tuple[Compiled, list[Array]]:
    """The program's one executable, and its arguments."""
    from refcomp.jit_cpu.export import Array  # LLVM is slow to import

    if isinstance(program, Func):
        names = [param.name for param in program.params]
    else:
        program = _at_sizes(program, sizes)
        # An output that replaces an input is no argument of its own: the function updates that input.
        names = [*program.input_names, *(name for name in program.output_names if name not in dict(program.aliases))]
    variant = refcomp.build(with_trace(program, options), threads=1, **keywords(options, "work_dir")).variant
    if variant.from_data:
        raise TargetError(f"the shape of an output of {program.name} depends on the data, so it has no fixed size")
    if variant.executable.arguments > len(names):
        raise TargetError(f"the working memory of {program.name} may be too large for a static arena")
    params = enumerate(zip(names, variant.params, strict=True))
    arrays = [Array(name, x.dtype, shape_at(x, sizes), at in variant.results) for at, (name, x) in params]
    return variant.executable, arrays


def _with_quantization(arrays: list[Array], file: Path) -> list[Array]:
    """The arguments, with the scales and zero points that a TFLite model gives them and its graph does not keep."""
    if not file.is_file() or file.stat().st_size > MAX_TFLITE_BYTES or (data := file.read_bytes())[4:8] != b"TFL3":
        return arrays
    from refcomp.frontend.tflite import quantization  # it needs the arm extra

    found = quantization(data, [array.name for array in arrays])
    return [array._replace(quantization=pair) for array, pair in zip(arrays, found, strict=True)]


def _stamp(example: bytes) -> bytes:
    return b"/* refcomp replaces this example unless it was edited: %08x */" % zlib.crc32(example)


def _is_edited(example: Path) -> bool:
    """Whether a main.c is there that somebody wrote or changed."""
    if not example.exists():
        return False
    stamp, _, rest = example.read_bytes().partition(b"\n")
    return stamp != _stamp(rest)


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
    from refcomp.jit_cpu.export import c_name, export  # LLVM is slow to import
    from refcomp.jit_cpu.target import CpuTarget

    if not isinstance(find_target(options.target)[1], CpuTarget):
        known = ", ".join(["cpu", *find_target("cpu")[0].aliases])
        raise TargetError(f"cannot export for {options.target}; the targets are {known}")
    name = c_name(options.name or Path(options.program).stem)
    name = name if name[:1].isalpha() and name != "main" else f"model_{name}".rstrip("_")
    program = read_program(options.program, options.function, options.tensor)
    sizes = read_sizes(options, wanted := Interface.of(program).sizes)
    for var in wanted:
        if not var.least <= sizes.get(var.name, -1) <= (var.bound or 0):
            raise Error(f"exported code has fixed shapes; give --size {var.name}=N, from {var.least} to {var.bound}")
    with progress.doing("exporting"):
        executable, arrays = _compile(program, sizes, options)
        result = export(executable, name, _with_quantization(arrays, Path(options.program)), sizes)
    lines = []
    for label, parts, limit in (("flash", result.flash, options.flash), ("RAM", result.ram, options.ram)):
        total, detail = sum(parts.values()), ", ".join(f"{part} {size:,}" for part, size in parts.items())
        if limit is not None and total > limit:
            raise TargetError(f"{name} needs {total:,} bytes of {label} ({detail}), but --{label.lower()} is {limit:,}")
        lines.append(f"{label}: {total:,} bytes ({detail})")
    (folder := Path(options.output)).mkdir(parents=True, exist_ok=True)
    files = {folder / file: contents for file, contents in result.files.items()}
    example = folder / "main.c"
    files[example] = _stamp(files[example]) + b"\n" + files[example]
    if _is_edited(example):
        del files[example]
        lines.append(f"kept {example}, which was edited")
    require_apart(options, *files)
    with writing(*files) as streams:
        for stream, contents in zip(streams, files.values(), strict=True):
            stream.write(contents)
    written = list(map(str, files))
    if options.json:
        print_json(files=written, function=f"{name}_run", flash=result.flash, ram=result.ram)
    else:
        print(f"wrote {', '.join(written)}", *lines, sep="\n")
    return 0

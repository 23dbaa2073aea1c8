"""Exports a program as an object file, a C header and an example main.c. `refcomp build` takes the same steps."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from refcomp.driver import build
from refcomp.driver.backends import find_target
from refcomp.driver.interface import Interface
from refcomp.graph.specialize import Entry
from refcomp.runtime.kernel import Kernel
from refcomp.spec.addresses import shape_at
from refcomp.spec.backend import Sizes
from refcomp.spec.expr import Const
from refcomp.spec.graph import Graph, Program, trace
from refcomp.spec.ir import Func
from refcomp.support.drafts import writing
from refcomp.support.errors import Error, TargetError
from refcomp.support.locks import lazy_import
from refcomp.support.signatures import check_arguments

if TYPE_CHECKING:
    from refcomp.jit_cpu.export import Array, Export


def require_exportable(target: str) -> None:
    with lazy_import():  # LLVM is slow to import
        from refcomp.jit_cpu.target import CpuTarget
    if not isinstance(find_target(target)[1], CpuTarget):
        known = ", ".join(["cpu", *find_target("cpu")[0].aliases])
        raise TargetError(f"cannot export for {target}; the targets are {known}")


def function_name(text: str) -> str:
    """What the files and the C function are called."""
    with lazy_import():
        from refcomp.jit_cpu.export import c_name
    name = c_name(text)
    return name if name[:1].isalpha() and name != "main" else f"model_{name}".rstrip("_")


def at_sizes(program: Func | Program, sizes: Sizes, spelling: str) -> Func | Graph:
    """A func itself, or a graph or a model at fixed shapes. `spelling` shows a user how to give a size."""
    for var in Interface.of(program).sizes:
        if not isinstance(size := sizes.get(var.name), int) or not var.least <= size <= (var.bound or 0):
            wanted = spelling.format(var.name)
            raise Error(f"exported code has fixed shapes; give {wanted}, from {var.least} to {var.bound}")
    if isinstance(source := getattr(program, "model", None) or program, Func):
        return source
    if isinstance(source, Graph):
        return source.like(*trace(source, sizes={var: Const(sizes[var.name]) for var in source.sizes}))
    if not isinstance(source, Entry) or not (graph := source.at(sizes)):
        raise Error("this model has shapes that depend on the values of its inputs, so it is not one C function")
    return graph


def exported(
    program: Func | Graph,
    kernel: Kernel,
    name: str,
    sizes: Sizes,
    described: Callable[[list[Array]], list[Array]] = list,
) -> Export:
    """The files for a program's kernel. `described` may add to what the header says of its arguments."""
    with lazy_import():
        from refcomp.jit_cpu.export import Array, export
        from refcomp.jit_cpu.runtime.executable import Compiled
    if isinstance(program, Func):
        names = [param.name for param in program.params]
    else:  # an output that replaces an input is no argument of its own: the function updates that input
        names = [*program.input_names, *(name for name in program.output_names if name not in dict(program.aliases))]
    if (variant := kernel.variant).from_data:
        raise TargetError(f"the shape of an output of {program.name} depends on the data, so it has no fixed size")
    assert isinstance(variant.executable, Compiled)
    if variant.executable.arguments > len(names):
        raise TargetError(f"the working memory of {program.name} may be too large for a static arena")
    params = enumerate(zip(names, variant.params, strict=True))
    arrays = [Array(name, x.dtype, shape_at(x, sizes), at in variant.results) for at, (name, x) in params]
    return export(variant.executable, name, described(arrays), sizes)


def _stamp(example: bytes) -> bytes:
    return b"/* refcomp replaces this example unless it was edited: %08x */" % zlib.crc32(example)


def _is_edited(example: Path) -> bool:
    """Whether a main.c is there that somebody wrote or changed."""
    if not example.exists():
        return False
    stamp, _, rest = example.read_bytes().partition(b"\n")
    return stamp != _stamp(rest)


def placed(result: Export, folder: Path) -> dict[Path, bytes]:
    """What to write in a folder, which this makes. An example that was edited is left out."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {folder / file: contents for file, contents in result.files.items()}
    example = files.pop(path := folder / "main.c")
    return files if _is_edited(path) else {**files, path: _stamp(example) + b"\n" + example}


def write(files: Mapping[Path, bytes]) -> None:
    with writing(*files) as streams:
        for stream, contents in zip(streams, files.values(), strict=True):
            stream.write(contents)


@check_arguments
def export(
    x: Func | Program,
    folder: str | os.PathLike[str],
    target: str = "cpu",
    name: str = "model",
    sizes: Mapping[str, int] | None = None,
    strict: bool = False,
    work_dir: str | os.PathLike[str] | None = None,
    fast_math: bool = False,
) -> Export:
    """Write `NAME.o`, `NAME.h` and an example `main.c` for a func, a graph or a model, at these sizes.

    The result has the bytes that they need of `flash` and of `ram`, part by part.
    """
    if not isinstance(x, Func | Program):
        raise Error(f"expected a func, a graph or a model, got {type(x).__name__}")
    require_exportable(target)
    sizes = {var.name: (sizes or {}).get(var.name, -1) for var in Interface.of(x).sizes}
    program = at_sizes(x, sizes, 'sizes={{"{}": N}}')
    kernel = build(program, target, 1, strict, work_dir=work_dir, fast_math=fast_math)
    write(placed(result := exported(program, kernel, function_name(name), sizes), Path(folder)))
    return result

"""The files that a command writes, which are never those that it reads."""

from __future__ import annotations

import argparse
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from refcomp.driver.records import Records
from refcomp.support.drafts import writing
from refcomp.support.errors import Error
from refcomp.tools.cli.inputs import name_and_path


def _sources(options: argparse.Namespace) -> Iterator[str | Path]:
    """Every file that a command reads, also through another."""
    given = vars(options)
    yield from (name_and_path(item)[1] for item in given.get("input", ()))
    if given.get("trace"):
        yield options.trace
    if given.get("work_dir"):
        yield Records(options.work_dir).path
    for program in (Path(given[name]) for name in ("program", "first", "second") if name in given):
        yield program
        if program.suffix.lower() in (".onnx", ".onnxtxt") and os.path.isfile(program):  # a pipe is read only once
            from refcomp.frontend.onnx.protos import external_files

            yield from external_files(program)


def require_apart(options: argparse.Namespace, *outputs: str | Path) -> None:
    """Refuse an output that is one of the command's inputs, by whatever link or spelling."""
    for output in filter(os.path.isfile, outputs):
        for source in _sources(options):
            if os.path.exists(source) and os.path.samefile(output, source):
                raise Error(f"cannot write {output}: it would replace the input {source}")


def require_place(options: argparse.Namespace, output: str | None) -> None:
    """Refuse an output that has nowhere to go before the work, and not after it."""
    if output:
        if os.path.isdir(output) or not os.path.isdir(os.path.dirname(output) or "."):
            raise Error(f"cannot write {output}: it must name a file in a folder that exists")
        require_apart(options, output)


def save_arrays(path: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Write one array as .npy, .pb or raw .bin, or all as .npz. `np.savez` renames the file, and reserves names."""
    if (suffix := Path(path).suffix.lower()) in (".npy", ".pb", ".bin") and len(arrays) != 1:
        raise Error(f"a {suffix} file holds one array, and there are {len(arrays)}; use .npz")
    with writing(path) as (stream,):
        if suffix == ".npy":
            np.save(stream, next(iter(arrays.values())))
        elif suffix == ".pb":
            from onnx.numpy_helper import from_array

            stream.writelines(from_array(array, name).SerializeToString() for name, array in arrays.items())
        elif suffix == ".bin":
            stream.writelines(array.tobytes() for array in arrays.values())
        else:
            with zipfile.ZipFile(stream, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)

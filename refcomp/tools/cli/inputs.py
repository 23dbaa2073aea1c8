"""A program's inputs, from files or drawn at random."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from refcomp.driver.interface import Interface
from refcomp.spec.addresses import shape_at
from refcomp.spec.dtypes import BF16
from refcomp.spec.expr import Buffer
from refcomp.spec.graph import Program
from refcomp.spec.ir import Func
from refcomp.support.errors import Error
from refcomp.tools.cli import common

DEFAULT_SIZE = 8


def add_workload(parser: argparse.ArgumentParser) -> None:
    """The arguments of a command that runs a program."""
    common.add_program(parser)
    files = "an .npz of inputs, or an .npy, ONNX .pb or raw .bin of one; the others are drawn at random"
    parser.add_argument("-i", "--input", action="append", default=[], metavar="[NAME=]FILE", help=files)
    parser.add_argument("--threads", type=int, help="how many CPU threads a kernel uses")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the random inputs")


@dataclass(frozen=True)
class Workload:
    """A program, with an array for each input and a value for each size. `drawn` names the arrays that are random."""

    program: Func | Program
    interface: Interface
    arrays: dict[str, np.ndarray]
    drawn: list[str]
    sizes: dict[str, int]

    @property
    def named_sizes(self) -> dict[str, int]:
        """The sizes that a call passes as keywords. A func may have some that no shape decides."""
        free = self.sizes.keys() - self.interface.params.keys() if isinstance(self.program, Func) else ()
        return {name: self.sizes[name] for name in free}


def read_workload(options: argparse.Namespace) -> Workload:
    """The program and its inputs. A size comes from --size, or else from the inputs' shapes, or else is the default."""
    interface = Interface.of(program := common.read_program(options.program, options.function, options.tensor))
    found, params = _read_inputs(options.input, interface), interface.params
    arrays = {name: x for name, x in found.items() if not isinstance(x, Path)}
    given = common.read_sizes(options, interface.sizes)
    sizes = interface.solve(arrays, interface.guess(DEFAULT_SIZE, arrays, given) | given)
    arrays |= {name: _read_raw(x, name, params[name], sizes) for name, x in found.items() if isinstance(x, Path)}
    drawn = [name for name in interface.inputs if name not in arrays]
    arrays |= {name: draw(params[name], sizes, abs(options.seed) << 16 | at) for at, name in enumerate(drawn)}
    return Workload(program, interface, arrays, drawn, sizes)


def name_and_path(item: str) -> tuple[str, str]:
    """The parts of an --input. The name may be empty."""
    name, _, path = ("", "", item) if "=" not in item or os.path.exists(item) else item.partition("=")
    return name, path


def _read_inputs(items: Sequence[str], interface: Interface) -> dict[str, np.ndarray | Path]:
    """An array for each name, or the path of its raw bytes, which have no shape until the sizes are known.

    Those with a name take their places first, and the others fill what is left, in order.
    """
    params, needed = interface.params, interface.inputs
    found = [(path, *pair) for name, path in map(name_and_path, items) for pair in _read_file(path, name, interface)]
    inputs: dict[str, np.ndarray | Path] = {}
    for path, key, array in sorted(found, key=lambda entry: not entry[1]):
        key = key or next((free for free in needed if free not in inputs), "")
        if key not in params:
            raise Error(f"{path}: there is no input {key or 'left for it'}; the inputs are {', '.join(needed)}")
        if isinstance(array, np.ndarray) and array.dtype == "V2" and params[key].dtype is BF16:  # NumPy saves it so
            array = array.view(BF16.numpy)
        inputs[key] = array
    return inputs


def _read_file(path: str, name: str, interface: Interface) -> Sequence[tuple[str, np.ndarray | Path]]:
    """Each array that a file gives, and the input that it is for, or "" if nothing says."""
    params, needed = interface.params, interface.inputs
    if path.lower().endswith(".bin"):
        return [(name, Path(path))]
    if path.lower().endswith(".pb"):
        from refcomp.frontend.onnx.protos import read_tensor_file  # the onnx package is slow to import

        own, array = read_tensor_file(Path(path))
        numbered = {f"input_{at}": key for at, key in enumerate(needed)}  # ONNX's test data goes by its file's name
        return [(name or (own if own in params else numbered.get(Path(path).stem, own)), array)]
    arrays = _read_numpy(path)
    if not name:  # np.savez calls its positional arguments arr_0, arr_1 and so on, and stores them in that order
        return [("" if key not in params and re.fullmatch(r"arr_\d+", key) else key, x) for key, x in arrays.items()]
    if name not in arrays and len(arrays) != 1:
        raise Error(f"{path} has no array called {name}; it has {', '.join(arrays)}")
    return [(name, arrays[name if name in arrays else next(iter(arrays))])]


def _read_numpy(path: str) -> dict[str, np.ndarray]:
    """The arrays of an .npz, or that of an .npy under no name, in this machine's byte order."""
    try:
        loaded = np.load(path, allow_pickle=False)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        if arrays:
            return {key: array.astype(array.dtype.newbyteorder("="), copy=False) for key, array in arrays.items()}
        reason = "it holds no array"
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have errors of their own
        reason = getattr(error, "strerror", None) or "it is not an .npy or .npz file of numbers, or named .pb or .bin"
    raise Error(f"cannot read {path}: {reason}")


def _read_raw(path: Path, name: str, param: Buffer, sizes: Mapping[str, int]) -> np.ndarray:
    array = draw(param, sizes, None)
    with path.open("rb") as stream:
        if stream.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes or stream.read(1):
            raise Error(f"{path} must have {array.nbytes:,} bytes, as {name} is {param.dtype} of shape {array.shape}")
    return np.asarray(array.view(np.uint8) != 0) if array.dtype == bool else array


def draw(param: Buffer, sizes: Mapping[str, int], seed: int | None) -> np.ndarray:
    """A random input, or zeros without a seed. Wide integers are usually indices or masks, so they are 0 or 1."""
    shape, dtype = shape_at(param, sizes), param.dtype
    try:
        if seed is None:
            return np.zeros(shape, dtype.numpy)
        if dtype.is_float:
            return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype.numpy, copy=False)
        low, high = (int(dtype.lowest), int(dtype.highest)) if dtype.bits < 32 else (0, 1)
        return np.random.default_rng(seed).integers(low, high, shape, dtype.numpy, endpoint=True)
    except (MemoryError, ValueError):
        raise Error(f"cannot allocate {param.name}: {dtype} of shape {shape}") from None

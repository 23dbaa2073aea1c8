"""A program's inputs, from files or drawn at random."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from refcomp.runtime.arguments import solve_sizes
from refcomp.spec.addresses import shape_at
from refcomp.spec.dtypes import BF16
from refcomp.spec.expr import Buffer, variables
from refcomp.spec.ir import Func
from refcomp.support.errors import Error
from refcomp.tools.cli import common

DEFAULT_SIZE = 8


def configure_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="an .npz of inputs, or an .npy, ONNX .pb or raw .bin of one; the others are drawn at random",
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed of the random inputs")


def gather_inputs(
    program: Any, options: argparse.Namespace
) -> tuple[dict[str, Buffer], dict[str, np.ndarray], list[str], dict[str, int]]:
    """A program's parameters, an array for each input, the names of those that were drawn, and the sizes."""
    declared = getattr(program, "model", None) or program  # a model takes sizes that its one graph may not
    if isinstance(program, Func):
        params = {param.name: param for param in program.params}
        needed = [param.name for param in program.params if param not in program.outputs]
    else:
        params = dict(zip(program.input_names, declared.inputs, strict=True))
        needed = list(params)
    inputs = _read_inputs(options.input, params, needed)
    raw = {name: path for name, path in inputs.items() if isinstance(path, Path)}
    sizes = _choose_sizes(options, declared, params, {name: x for name, x in inputs.items() if name not in raw})
    inputs |= {name: _read_raw(path, name, params[name], sizes) for name, path in raw.items()}
    drawn = [name for name in needed if name not in inputs]
    inputs |= {name: draw(params[name], sizes, abs(options.seed) << 16 | at) for at, name in enumerate(drawn)}
    return params, inputs, drawn, sizes


def name_and_path(item: str) -> tuple[str, str]:
    """The parts of an --input. The name may be empty."""
    name, _, path = ("", "", item) if "=" not in item or os.path.exists(item) else item.partition("=")
    return name, path


def _read_inputs(items: Sequence[str], params: Mapping[str, Buffer], needed: Sequence[str]) -> dict[str, Any]:
    """An array for each name, or the path of its raw bytes, which have no shape until the sizes are known.

    Those with a name take their places first, and the others fill what is left, in order.
    """
    files = map(name_and_path, items)
    found = [(path, *pair) for name, path in files for pair in _read_file(path, name, params, needed)]
    inputs: dict[str, Any] = {}
    for path, key, array in sorted(found, key=lambda entry: not entry[1]):
        key = key or next((free for free in needed if free not in inputs), "")
        if key not in params:
            raise Error(f"{path}: there is no input {key or 'left for it'}; the inputs are {', '.join(needed)}")
        as_bits = params[key].dtype is BF16 and getattr(array, "dtype", "") == "V2"  # NumPy saves it so
        inputs[key] = array.view(BF16.numpy) if as_bits else array
    return inputs


def _read_file(path: str, name: str, params: Mapping[str, Buffer], needed: Sequence[str]) -> list[tuple[str, Any]]:
    """Each array that a file gives, and the input that it is for, or "" if nothing says."""
    if path.lower().endswith(".bin"):
        return [(name, Path(path))]
    if path.lower().endswith(".pb"):
        from refcomp.frontend.onnx.protos import read_tensor_file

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


def _choose_sizes(
    options: argparse.Namespace, program: Any, params: Mapping[str, Buffer], inputs: Mapping[str, np.ndarray]
) -> dict[str, int]:
    """Each size from --size, or else from the inputs' shapes, or else the value in its range nearest the default."""
    sizes = common.sizes_of(program)
    given = common.read_sizes(options, sizes)
    decided = variables([extent for name in inputs for extent in params[name].shape])
    defaults = {var.name: min(max(DEFAULT_SIZE, var.least), var.bound or 0) for var in sizes if var not in decided}
    shapes = [array.shape for array in inputs.values()]
    return solve_sizes([params[name] for name in inputs], shapes, sizes, defaults | given)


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

"""Compile a program, run it once, and summarise its outputs."""

from __future__ import annotations

import argparse
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import refcomp
from refcomp.cli import common
from refcomp.driver.arguments import evaluate, solve_sizes
from refcomp.spec.dtypes import BF16
from refcomp.spec.errors import Error
from refcomp.spec.expr import Buffer, variables
from refcomp.spec.ir import Func

DEFAULT_SIZE = 8


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_program(parser)
    parser.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="an .npz of inputs by name, or an .npy of one; inputs that are not given are drawn at random",
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed of the random inputs")
    parser.add_argument("-o", "--output", metavar="FILE", help="save the outputs by name as .npz, or the one as .npy")
    parser.add_argument("--threads", type=int, help="how many CPU threads to use")
    parser.add_argument("--check", action="store_true", help="hold every step, pass and kernel to the interpreter")
    common.add_json(parser)
    group = parser.add_argument_group("debugging, in the interpreter")
    one = group.add_mutually_exclusive_group()
    one.add_argument("--watch", metavar="ELEMENT", help="list every store to an element, such as 'C[3, 5]'")
    one.add_argument("--stop", metavar="BLOCK", help="print the buffers on entry to a block")
    one.add_argument("--bisect", action="store_true", help="find the first step or pass that changes the result")
    group.add_argument("--when", metavar="CONDITION", help="stop only where this holds; without --stop, after a store")
    group.add_argument("--hit", type=int, default=1, metavar="N", help="stop the Nth time, not the first")
    group.add_argument("--lowered", action="store_true", help="watch or stop the program as lowered for the target")


def main(options: argparse.Namespace) -> int:
    program = common.read_program(options.program, options.function, options.tensor)
    declared = getattr(program, "model", None) or program  # a model takes sizes that its one graph may not
    if isinstance(program, Func):
        params, names = {param.name: param for param in program.params}, [param.name for param in program.outputs]
        needed = [name for name in params if name not in names]
    else:
        params, names = dict(zip(program.input_names, declared.inputs, strict=True)), program.output_names
        needed = list(params)
    inputs = _read_inputs(options.input, params, needed)
    sizes = _choose_sizes(options, declared, params, inputs)
    drawn = [name for name in needed if name not in inputs]
    inputs |= {name: _draw(params[name], sizes, abs(options.seed) << 16 | at) for at, name in enumerate(drawn)}
    unsolved = {name: size for name, size in sizes.items() if isinstance(program, Func) and name not in params}

    start = time.perf_counter()
    subject = common.read_schedule(program, options)
    if options.bisect or any(value is not None for value in (options.watch, options.stop, options.when)):
        arrays = [inputs[name] if name in inputs else _draw(params[name], sizes, None) for name in params]
        return _debug(subject, arrays, unsolved, options)
    kernel = refcomp.build(subject, options.target, options.threads, options.strict, options.check)
    results = kernel(**inputs, **unsolved)
    seconds = time.perf_counter() - start

    outputs = dict(zip(names, results if isinstance(results, tuple) else [results] * len(names), strict=True))
    if options.output:
        common.save_arrays(options.output, outputs)
    summary = [_summary(name, array) for name, array in outputs.items()]
    matched, sampled = len(kernel.verdicts), sum(verdict.sampled for verdict in kernel.verdicts)
    if options.json:
        figures = {"matched": matched, "sampled": sampled, "seconds": seconds, "instructions": kernel.instructions}
        common.print_json(outputs=summary, drawn=drawn, sizes=sizes, **figures)
        return 0
    common.print_table(("output", "dtype", "shape", "min", "max", "first values"), map(_row, summary))
    print(f"\nBuilt and ran on {options.target} in {seconds:.2f} s.")
    if kernel.instructions:
        print(f"The last native call took {kernel.instructions:,} instructions, which are not cycles.")
    if drawn:
        chosen = "".join(f", {name}={size}" for name, size in sizes.items())
        print(f"Random inputs (seed {options.seed}{chosen}): {', '.join(drawn)}.")
    if matched:
        share = f", {sampled} of them on a sample" if sampled else ""
        print(f"Checked: {matched} kernel{'s' * (matched > 1)} gave the interpreter's bits{share}.")
    return 0


def _debug(subject: Any, arrays: Sequence[Any], sizes: Mapping[str, Any], options: argparse.Namespace) -> int:
    """Watch, stop or bisect. A trap fails, and so does a change that no rounding step explains."""
    if options.json or options.output or (options.when is not None and (options.bisect or options.watch)):
        raise Error("--watch, --bisect and --when do not go together, or with --json or --output")
    if options.bisect:
        bisect = partial(refcomp.debug.bisect, subject, *arrays, target=options.target, strict=options.strict, **sizes)
        print((change := bisect()) or "no step or pass changes the result")
        if change and not change.stage.exact:
            print(f"Rounding aside, {(change := bisect(rounding=False)) or 'nothing changes it.'}")
        return int(change is not None)
    subject = refcomp.lower(subject, options.target, options.strict) if options.lowered else subject
    if options.watch is not None:
        print(watched := refcomp.debug.watch(subject, options.watch, *arrays, **sizes))
        return int(watched.trap is not None)
    stopped = refcomp.debug.stop(subject, *arrays, block=options.stop, when=options.when, hit=options.hit, **sizes)
    print(stopped or "never stopped")
    return 0


def _read_inputs(items: Sequence[str], params: Mapping[str, Buffer], needed: Sequence[str]) -> dict[str, np.ndarray]:
    inputs: dict[str, np.ndarray] = {}
    for item in items:
        name, _, path = ("", "", item) if "=" not in item or Path(item).exists() else item.partition("=")
        try:
            loaded = np.load(path, allow_pickle=False)
            arrays = {name: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
            if not all(isinstance(array, np.ndarray) for array in arrays.values()):
                raise ValueError
        except Exception as error:  # zipfile, zlib and NumPy's header parser each have errors of their own
            reason = getattr(error, "strerror", None) or "it is not an .npy or .npz file of numbers"
            raise Error(f"cannot read {path}: {reason}") from None
        if name and name not in arrays:
            raise Error(f"{path} has no array called {name}; it has {', '.join(arrays)}")
        for key, array in ({name: arrays[name]} if name else arrays).items():
            key = key or next((free for free in needed if free not in inputs), "")
            if key not in params:
                raise Error(f"{path}: there is no input {key or 'left for it'}; the inputs are {', '.join(needed)}")
            as_bits = params[key].dtype is BF16 and array.dtype == np.dtype("V2")  # NumPy saves it so
            inputs[key] = array.view(BF16.numpy) if as_bits else array.astype(array.dtype.newbyteorder("="), copy=False)
    return inputs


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


def _draw(param: Buffer, sizes: Mapping[str, int], seed: int | None) -> np.ndarray:
    """A random input, or zeros without a seed. Wide integers are usually indices or masks, so they are 0 or 1."""
    shape, dtype = tuple(evaluate(extent, sizes) for extent in param.shape), param.dtype
    try:
        if seed is None:
            return np.zeros(shape, dtype.numpy)
        if dtype.is_float:
            return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype.numpy, copy=False)
        low, high = (int(dtype.lowest), int(dtype.highest)) if dtype.bits < 32 else (0, 1)
        return np.random.default_rng(seed).integers(low, high, shape, dtype.numpy, endpoint=True)
    except (MemoryError, ValueError):
        raise Error(f"cannot allocate {param.name}: {dtype} of shape {shape}") from None


def _summary(name: str, array: np.ndarray) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return value.item() if np.isfinite(value) else str(value)  # JSON has no NaN or infinity

    values = array.reshape(-1).astype(np.float32) if array.dtype == BF16.numpy else array.reshape(-1)
    low, high = (plain(values.min()), plain(values.max())) if values.size else (None, None)
    first = list(map(plain, values[:4]))
    return {"name": name, "dtype": str(array.dtype), "shape": array.shape, "min": low, "max": high, "first": first}


def _row(summary: Mapping[str, Any]) -> list[Any]:
    def short(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)

    first = " ".join(map(short, summary["first"]))
    return [summary["name"], summary["dtype"], summary["shape"], short(summary["min"]), short(summary["max"]), first]

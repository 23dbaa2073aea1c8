"""Runs the part of a graph that works on constants alone, which is mostly the packing of its weights.

Each result has a recipe: a digest of the kernels that make it and of the contents of the constants that they read.
What has the same recipe is the same tensor, so it is taken from another variant, or from the disk, if one has it.
A checked build takes only what a checked build has made.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from weakref import WeakValueDictionary

import numpy as np

from refcomp.driver.checked import variant_of
from refcomp.driver.compiler import Compiler
from refcomp.graph.folding import live_part
from refcomp.runtime import weight_cache
from refcomp.runtime.variant import CallLog, Lowered, Variant
from refcomp.spec.addresses import footprint, shape_at
from refcomp.spec.expr import Buffer
from refcomp.spec.graph import Graph, mapped
from refcomp.spec.ir import Func
from refcomp.spec.tensor import Data
from refcomp.support import pages, progress

_MOST_PARTS = 16
_PACKED: WeakValueDictionary[str, Data] = WeakValueDictionary()


def _recipes(early: Graph, checked: bool) -> list[str]:
    def digest(item: object) -> str:
        return hashlib.sha256(repr(item).encode(errors="surrogatepass")).hexdigest()

    code = cache(lambda callee: digest(callee.but(name="")) if isinstance(callee, Func) else callee)
    found = {buffer: (data.digest, buffer.shape, buffer.dtype) for buffer, data in early.constants}
    for node in early.nodes:
        call = digest((code(node.callee), mapped(node.arguments, Buffer, found.__getitem__)))
        found.update((y, (f"{call} {at}", y.shape, y.dtype)) for at, y in enumerate(node.results))
    return [digest((found[y], checked)) for y in early.outputs]


def _compute(early: Graph, outputs: Sequence[Buffer], arrays: Sequence[np.ndarray], host: Compiler) -> None:
    """Fill some of the outputs. A large model goes in parts, so that it is never in memory both packed and plain."""
    sources = sum(footprint(buffer) for buffer, _ in live_part(early, early.nodes, outputs)[0].constants)
    count = min(1 + sources // pages.WORTH_A_FILE, _MOST_PARTS)
    ends = np.cumsum([array.nbytes for array in arrays])
    parts = list[tuple[Variant, list[np.ndarray]]]()  # all are compiled first, while no result takes memory yet
    for places in np.split(np.arange(len(arrays)), np.searchsorted(ends, ends[-1] * np.arange(1, count) // count)):
        if own := [outputs[at] for at in places]:
            part = live_part(early, early.nodes, own)[0].but(output_names=tuple(y.name for y in own))
            parts.append((variant_of(host, Lowered(part)), [arrays[at] for at in places]))
    for variant, results in parts:
        variant.run(results, {}, CallLog())
        variant.executable.free_scratch()
        pages.release((data.array for _, data in early.constants), ())


def _made(early: Graph, wanted: Mapping[str, Buffer], host: Compiler, cached: bool) -> list[Data]:
    outputs, key = list(wanted.values()), f"weights {list(wanted)}"
    kinds = [(shape_at(y, {}), y.dtype.numpy) for y in outputs]
    pages.require_memory("packing the constants", sum(map(footprint, outputs)))
    if cached and (found := weight_cache.load(key, kinds)):
        return found
    # A packed weight may have padding that nothing writes. Zeros there let equal weights share their memory.
    _compute(early, outputs, arrays := pages.zeros(kinds), host)
    digests = list(map(Data.digest_of, arrays))
    made = list(map(Data.shared, digests, weight_cache.save(key, arrays, digests) if cached else arrays))
    pages.release((), (array for array, data in zip(arrays, made, strict=True) if data.array is not array))
    return made


@progress.doing("packing the weights")
def fold(early: Graph, late: Graph, host: Compiler, cached: bool) -> Graph:
    """`late` with the outputs of `early` as constants. Unless they may be `cached`, `host` computes them all."""
    recipes = _recipes(early, host.check)
    pages.release((data.array for _, data in early.constants), ())  # a rewrite may have read them
    found = {recipe: data for recipe in recipes if cached and (data := _PACKED.get(recipe))}
    if wanted := {recipe: y for recipe, y in zip(recipes, early.outputs, strict=True) if recipe not in found}:
        found.update(zip(wanted, _made(early, wanted, host, cached), strict=True))
    if cached:
        _PACKED.update(found)
    buffers = [y.but(name=name) for y, name in zip(early.outputs, early.output_names, strict=True)]
    return late.but(constants=(*late.constants, *zip(buffers, map(found.__getitem__, recipes), strict=True)))

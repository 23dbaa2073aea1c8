"""Constant folding: of one tensor, of whole calls, and of the loop nests within a kernel that pack its weights."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence, Set

import numpy as np

from refcomp import ops
from refcomp.graph.checks import replay_change
from refcomp.graph.matching import untransposed
from refcomp.spec.addresses import footprint
from refcomp.spec.dtypes import DType
from refcomp.spec.expr import Buffer, Layout, Load, sizes_in, variables
from refcomp.spec.graph import Apply, Graph
from refcomp.spec.ir import Call, Func, Stmt, Store, loaded, results, statements_of, written
from refcomp.spec.tensor import Tensor, in_order, make_func
from refcomp.support.locks import lazy_import

MAX_GROWTH = 16
SMALL_BYTES = 1 << 20
UNPACKS = "unpacks"
"""The annotation of a kernel that widens packed constants. To fold more of it than copies would undo their packing."""


def unpacks(x: Tensor) -> bool:
    """Whether a tensor is the values of some codes: in a storage format, or quantised in blocks."""
    return bool(x.origins) and x.origins[0].callee in (ops.unpack, ops.decode, ops.dequantize_blocks, ops.from_panels)


def constant_value(x: Tensor, given: Mapping[Tensor, np.ndarray] | None = None) -> np.ndarray | None:
    """The elements of a tensor, if operators make it from constants and the tensors that are `given`, and no size."""
    given = given or {}
    if x in given or x.stage is None:
        return given.get(x, x.constant and x.constant.array)
    source, order = untransposed(x)
    if source is not x:  # as most weights are, and NumPy need not copy them
        return None if (array := constant_value(source, given)) is None else array.transpose(order)
    stages = in_order([x], lambda tensor: None if tensor in given else tensor.stage)
    leaves = dict.fromkeys(each for stage in stages for each in stage.inputs if each in given or each.stage is None)
    arrays = [array for leaf in leaves if (array := constant_value(leaf, given)) is not None]
    func = make_func("constant", [*leaves, x], stages) if len(arrays) == len(leaves) else None
    if func is None or func.sizes or any(unpacks(stage.outputs[0]) for stage in stages):
        return None
    with lazy_import():  # a warm start needs no interpreter
        from refcomp import interp
    interp.run(func, [*arrays, result := np.zeros(x.shape, x.dtype.numpy)])
    return result


def is_normal(values: np.ndarray | None, dtype: DType) -> bool:
    """Whether some numbers are known, and each is 0 or has the full precision of `dtype`."""
    if values is None:
        return False
    sizes, limits = np.abs(values[values != 0]), np.finfo(dtype.numpy)
    return bool(((sizes >= limits.tiny) & (sizes <= limits.max)).all())


def worth_folding(inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> bool:
    """Whether results computed from constants have a fixed size, and are not far larger than those."""
    if variables([extent for output in outputs for extent in output.shape]):
        return False
    return sum(map(footprint, outputs)) <= max(SMALL_BYTES, MAX_GROWTH * sum(map(footprint, inputs)))


def known_tensors(graph: Graph) -> set[Buffer]:
    """The constants, and the results that can be worked out from them at build time."""
    known = {buffer for buffer, _ in graph.constants}
    for node in graph.nodes:
        late = isinstance(node.callee, Func) and (node.callee.sizes or node.callee.annotation(UNPACKS))
        if known.issuperset(node.inputs) and not late and worth_folding(node.inputs, node.results):
            known.update(node.results)
    return known


def live_part(graph: Graph, nodes: Sequence[Apply], outputs: Sequence[Buffer]) -> tuple[Graph, Collection[Buffer]]:
    """The graph of those of `nodes` that `outputs` need, and every tensor that it reads."""
    needed, kept = dict.fromkeys(outputs), []
    for node in reversed(nodes):
        if not needed.keys().isdisjoint(node.results):
            needed.update(dict.fromkeys(node.inputs))
            kept.append(node)
    constants = tuple(pair for pair in graph.constants if pair[0] in needed)
    return graph.but(constants=constants, nodes=tuple(kept[::-1]), outputs=tuple(outputs)), needed


def split_constants(graph: Graph) -> tuple[Graph, Graph]:
    """A graph of kernels and views as two: one with no inputs, and the rest, which takes its outputs as constants."""
    known = known_tensors(graph)
    folded = [y for node in graph.nodes if isinstance(node.callee, Func) for y in node.results if y in known]
    skipped = set(folded)
    late, read = live_part(graph, [node for node in graph.nodes if node.results[0] not in skipped], graph.outputs)
    early = live_part(graph, graph.nodes, tuple(y for y in folded if y in read))[0]
    names = tuple(y.name for y in early.outputs)
    return early.but(name="constants", inputs=(), input_names=(), output_names=names), late


def hoist(func: Func, constants: Set[str], check: bool = False) -> tuple[Func, Func] | None:
    """Split off the top-level nests that fill scratch from the parameters named in `constants` alone.

    The first func takes those and gives the scratch. The second takes the scratch before the other parameters.
    """
    plain = {b for b in func.scratch if b.scope == "global" and b.layout == Layout() and not variables(b.shape)}
    known = {param for param in func.params if param.name in constants}
    early: list[Stmt] = []
    late: list[Stmt] = []
    for place, nest in enumerate(func.body):
        # A nest may run ahead of the others if it reads only what is known, and nothing else touches its results first.
        others = [*late, *func.body[place + 1 :]]
        own, filled = written(nest), results(nest)
        fixed = loaded(nest) <= known | own and not sizes_in(nest)
        alone = filled <= plain and not filled & (written(others) | loaded(late))
        keeps_packing = not func.annotation(UNPACKS) or all(type(x.value) is Load for x in statements_of(nest, Store))
        if fixed and alone and keeps_packing and loaded(nest) & known and not statements_of(nest, Call):
            known |= filled
            early.append(nest)
        else:
            late.append(nest)
    needed = loaded(late)
    packed = tuple(buffer for buffer in func.scratch if buffer in known and buffer in needed)
    if not packed:
        return None
    sources = tuple(param for param in func.params if param in loaded(early))
    temporary = tuple(buffer for buffer in func.scratch if buffer in known - needed)
    first = Func(f"{func.name}_pack", sources + packed, tuple(early), temporary)
    params = tuple(param for param in func.params if param in needed or param not in known)
    rest = func.but(params=packed + params, body=tuple(late), scratch=tuple(b for b in func.scratch if b not in known))
    if check:
        replay_change(func, func.but(body=first.body + rest.body), "hoisting work on constants")
    return first, rest

"""What users and the torch.compile back end ask of the reader."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from operator import getitem

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node

from refcomp.frontend.layers import need
from refcomp.frontend.torch.fx import Converter, is_formula, is_token, name_of, results_of, title, value_of
from refcomp.frontend.torch.model import Model
from refcomp.frontend.torch.readers import READERS
from refcomp.frontend.torch.reading import rehearse
from refcomp.frontend.torch.records import Step
from refcomp.frontend.torch.symbols import SYMBOLIC, Symbols, guard_signs
from refcomp.ops.memo import remembering
from refcomp.spec.expr import Buffer, Var
from refcomp.spec.graph import Graph
from refcomp.spec.identifiers import Names
from refcomp.spec.limits import bounded
from refcomp.spec.scalar import Undecided
from refcomp.support.errors import InvalidProgram
from refcomp.support.locks import compiling, seldom_collecting

Weights = Mapping[Node, torch.Tensor | np.ndarray] | Mapping[str, torch.Tensor | np.ndarray]
_DRAWS = ("bernoulli", "rrelu_with_noise")
"""Their decompositions draw other numbers than eager does."""


@cache
def _table() -> dict[torch._ops.OperatorBase, Callable[..., object]]:
    table = torch.export.default_decompositions().materialize()
    return {op: rule for op, rule in table.items() if name_of(op) not in READERS and not name_of(op).startswith(_DRAWS)}


def decompositions() -> dict[torch._ops.OperatorBase, Callable[..., object]]:
    """Torch's decompositions to Core ATen, but for the operators that have a reader, such as attention and norms."""
    return dict(_table())


@lru_cache(maxsize=4096)
def _refusal(step: Step, unbacked: frozenset[Var]) -> str | None:
    try:
        rehearse(step, unbacked)
    except Undecided:  # narrower ranges will settle it
        return None
    except InvalidProgram as error:
        return str(error).partition(": ")[2]
    return None


@compiling()
@bounded()
def refusal(node: Node) -> str | None:
    """Why `read` would refuse a node, starting with its operator's name; or None. A `getitem` goes with its source.

    If the node needs an int argument as a size, this makes dynamo guard its sign.
    """
    if node.target is getitem:
        return refusal(node.args[0])
    labels: dict[Node, str] = {}  # nodes that differ only in their names make one step
    converter = Converter(Symbols(), lambda x: labels.setdefault(x, f"x{len(labels)}"))
    try:
        if node.op == "output" or isinstance(value_of(node), GraphModule):
            return None
        if node.op in ("placeholder", "get_attr") or is_formula(node):
            converter.reference(node)
            asks_layout = name_of(node.target).startswith(("sym_storage_offset", "sym_stride"))
            need(not (asks_layout and converter.symbols.unbacked), "a graph does not know where torch keeps a view")
            return None
        reason = _refusal(converter.step(node), frozenset(converter.symbols.unbacked))
    except InvalidProgram as error:
        reason = str(error)
    if reason and guard_signs(map(value_of, node.all_input_nodes)):
        return refusal(node)
    return reason and f"{title(node)}: {reason}"


def _inputs(nodes: Mapping[str, Node], symbols: Symbols) -> dict[str, Node]:
    """The placeholders that a call must give: every tensor, and each number that their shapes do not decide."""
    values = {name: node.meta.get("val") for name, node in nodes.items() if not is_token(node)}
    tensors = {name: x for name, x in values.items() if isinstance(x, torch.Tensor)}
    extents = [(f"{name}_{axis}", n) for name, x in tensors.items() for axis, n in enumerate(x.shape)]
    numbers = [(name, x) for name, x in values.items() if isinstance(x, SYMBOLIC) and nodes[name].users]
    needed = list(tensors)
    for wholes in (False, True):
        symbols.give(extents, True, wholes)
        needed += symbols.give(numbers, False, wholes)
    return {name: node for name, node in nodes.items() if name in needed}


@compiling()
@bounded()
def _graph(
    module: GraphModule,
    converter: Converter,
    constants: Weights,
    inputs: Mapping[str, Node],
    outputs: Mapping[str, object],
    aliases: Mapping[str, str],
) -> Graph:
    with seldom_collecting(), remembering():
        given = _inputs(inputs, converter.symbols)
        weights = {str(key): value for key, value in constants.items()}
        block = converter.block(module, weights, given.values(), list(outputs.values()))
        return Model(block, tuple(given), tuple(outputs), tuple(aliases.items()), converter.symbols.example).graph()


def read(graph_module: GraphModule, constants: Weights, aliases: Mapping[int, Node | str] | None = None) -> Graph:
    """A functional graph of ATen operators, whose nodes have their fake values in `meta["val"]`.

    `constants` has the values of some placeholders, by node or by name. The inputs are the other placeholders, in
    order and under their names, but for the numbers that a shape decides or nothing reads. A call gives any number
    that is left as its `number_argument`.

    There is an output `y0`, `y1` and so on for each result that is not None, and a number comes as a tensor of no axes.
    `aliases` has, by a result's position, the placeholder that it is to be stored in. All tensors are row-major,
    whatever their strides in torch. A graph that has a `model` covers other sizes only if it is built as it is.
    """
    fixed = set(map(str, constants))
    inputs = {node.name: node for node in graph_module.graph.find_nodes(op="placeholder") if node.name not in fixed}
    outputs = {f"y{at}": y for at, y in enumerate(results_of(graph_module)) if y is not None}
    stored = {f"y{at}": str(x) for at, x in (aliases or {}).items()}
    return _graph(graph_module, Converter(Symbols()), constants, inputs, outputs, stored)


def number_argument(port: Buffer, number: float) -> np.ndarray:
    """A SymInt or SymFloat as the array that its input takes. A size is the first extent of one with no elements."""
    return np.empty((int(number), 0), bool) if port.shape else np.array(number, port.dtype.numpy)


def _output_names(program: ExportedProgram, count: int) -> Sequence[str]:
    """The keys under which a model returns its outputs, or else `output`, `output_1` and so on."""
    tree = torch.utils._pytree
    paths = tree.tree_flatten_with_path(tree.tree_unflatten(range(count), program.call_spec.out_spec))[0]
    keys = [[getattr(key, "key", getattr(key, "name", None)) for key in path] for path, _ in paths]
    return [".".join(str(key) for key in path if key is not None) or "output" for path in keys]


def from_exported_program(program: ExportedProgram, take_parameters: bool = False) -> Graph:
    """The graph of what `torch.export.export` gave, with its weights as constants and its dynamic shapes as sizes.

    The inputs are the model's, and then each buffer that it changes, under its name in the `state_dict`. The outputs
    are the model's, and then a `new_` one for each input that it changes, which a call stores in the caller's array.
    With `take_parameters`, the model's parameters are inputs too, in order and before the buffers.
    """
    need(
        isinstance(program, ExportedProgram), f"expected what torch.export.export gives, not a {type(program).__name__}"
    )
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch warns of its own use of LeafSpec
        program = program.run_decompositions(decompositions())
    module, signature, stored = program.graph_module, program.graph_signature, program.state_dict | program.constants
    returned = zip(signature.output_specs, results_of(module), strict=True)
    results = [(spec, y) for spec, y in returned if spec.kind is not OutputKind.TOKEN]
    changed = {spec.target: y for spec, y in results if spec.kind.name.endswith("MUTATION")}
    own = [y for spec, y in results if spec.kind is OutputKind.USER_OUTPUT]
    need(len(own) + len(changed) == len(results), "a program with gradients is not supported")
    inputs, parameters, states, constants = {}, {}, {}, {}
    for spec, node in zip(signature.input_specs, module.graph.find_nodes(op="placeholder"), strict=True):
        if spec.kind is InputKind.USER_INPUT:
            inputs[node.name] = node
        elif spec.target in changed:
            states[spec.target] = node
        elif take_parameters and spec.kind is InputKind.PARAMETER:
            parameters[node.name] = node
        elif spec.kind is not InputKind.TOKEN:
            need(isinstance(stored.get(spec.target), torch.Tensor), f"{node.name} is not a tensor")
            constants[node.name] = stored[spec.target]
    need(inputs.keys().isdisjoint(states), f"an input and a buffer have one name: {inputs.keys() & states.keys()}")
    fresh = Names(())
    outputs = {fresh(name): y for name, y in zip(_output_names(program, len(own)), own, strict=True) if y is not None}
    aliases = {fresh(f"new_{name}"): name for name in changed}
    outputs |= {new: changed[name] for new, name in aliases.items()}
    converter = Converter(Symbols(program.range_constraints), whole_inputs=True)
    return _graph(module, converter, constants, inputs | parameters | states, outputs, aliases)

"""`TensorIntrin`: loops for `tensorize` to match, and other loops to put in their place."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

from refcomp.compat.tvm.names import SEE_GUIDE, export
from refcomp.driver.instructions import register_instruction
from refcomp.driver.verify import verify
from refcomp.spec import instructions
from refcomp.spec.access import inline_call
from refcomp.spec.expr import Var
from refcomp.spec.identifiers import Names, identifier
from refcomp.spec.ir import Alloc, Body, Call, Func, Instruction, Store, allocated, statements
from refcomp.spec.names import rebind, unique_names
from refcomp.spec.node import Node, find, rewrite
from refcomp.support.errors import InvalidProgram

_IMPLEMENTATIONS: dict[Instruction, Func] = {}


@export("tir.TensorIntrin")
@dataclass(frozen=True)
class TensorIntrin:
    desc: Func
    impl: Func
    _by_name: ClassVar[dict[str, TensorIntrin]] = {}

    @classmethod
    def register(cls, name: str, desc: Func, impl: Func, override: bool = False) -> None:
        """Make `desc` an instruction, unless `impl` computes something else."""
        if name in cls._by_name and not override:
            raise InvalidProgram(f"there is an intrinsic {name!r} already; pass override=True to replace it")
        if not isinstance(desc, Func) or not isinstance(impl, Func):
            raise InvalidProgram("an intrinsic's description and implementation are funcs")
        match [node for node in statements(impl) if isinstance(node, Call | Store)]:
            case [Call(instruction)]:  # another name for it, and `tensorize` holds the loops to its own body
                instructions.REGISTERED[name] = instruction
            case _:
                if (verdict := verify(desc, impl)).status not in ("proved", "tested"):
                    raise InvalidProgram(f"the implementation of {name} is not its description: {verdict}; {SEE_GUIDE}")
                instruction = instructions.REGISTERED[name] = register_instruction(identifier(name), desc)
                _IMPLEMENTATIONS[instruction] = impl
        cls._by_name[name] = cls(desc, impl)

    @classmethod
    def get(cls, name: str, allow_missing: bool = False) -> TensorIntrin | None:
        if name not in cls._by_name and not allow_missing:
            raise InvalidProgram(f"no intrinsic {name!r} was registered")
        return cls._by_name.get(name)


def _binders(tree: Node | Body) -> list[Var]:
    return [var for node in find(tree, Node) if isinstance(var := vars(node).get("var"), Var)]


def implemented(func: Func) -> Func:
    """A func with the loops of each intrinsic's implementation in place of its calls."""
    if not any(isinstance(node, Call) for node in statements(func)):
        return func
    buffers, variables = (*func.params, *func.scratch, *allocated(func)), (*func.sizes, *_binders(func))
    fresh = Names(x.name for group in (buffers, variables) for x in group)

    def change(node: Node) -> Body | None:
        if isinstance(node, Call) and (impl := _IMPLEMENTATIONS.get(node.instruction)):
            body = inline_call(node.but(instruction=node.instruction.but(body=impl)))
            scratch = {x: x.but(name=fresh(x.name)) for x in impl.scratch}
            body = rebind(body, {x: x.but(name=fresh(x.name)) for x in _binders(body)} | scratch)
            return reduce(lambda inner, buffer: (Alloc(buffer, inner),), scratch.values(), body)
        return None

    return unique_names(rewrite(func, change))

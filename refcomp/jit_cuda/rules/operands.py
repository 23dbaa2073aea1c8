"""Before the rules: gives a matmul's operand a stage of its own, where the tile rules cannot take it as it is."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from refcomp.jit_cuda.rules.hopper import for_wgmma
from refcomp.jit_cuda.rules.tiles import worth_tiling
from refcomp.jit_cuda.target import Gpu
from refcomp.schedule.library import Options, Stage, stages
from refcomp.schedule.primitives.regions import axes_over, everywhere
from refcomp.spec.dtypes import F32
from refcomp.spec.expr import Expr, Layout, Load, const, op, substitute
from refcomp.spec.ir import Block, Body, Func, Stmt, Store
from refcomp.spec.names import Namer
from refcomp.spec.node import Node, map_children, rewrite
from refcomp.support.errors import ScheduleError
from refcomp.support.locks import lazy_import

_DROPPED_BITS = 13
"""How many bits of a float32's fraction tf32 lacks."""
_LARGEST = (2 - 2.0**-10) * 2.0**127


def stage_operands(func: Func, gpu: Gpu, options: Options) -> Func:
    """The func with a copy of each operand that is both factors of a product, or that must be rounded to tf32.

    The tile rules fetch each factor through a buffer of its own, and then inline a plain copy again.
    """
    staged = func
    for stage in stages(func):
        with suppress(ScheduleError):
            found = worth_tiling(stage)
            if _takes_tf32(stage, gpu, options):
                for load in (found.left, found.right):
                    staged = _through_copy(staged, stage, load, "tf32", to_tf32)
            elif found.left.buffer == found.right.buffer:
                staged = _through_copy(staged, stage, found.right, "again", lambda value: value)
    if options.check and staged != func:
        with lazy_import():  # slow to import, and only a check needs it
            from refcomp.gate import replay
        replay(func, staged, not gpu.tf32, "staging the operands")
    return staged


def _takes_tf32(stage: Stage, gpu: Gpu, options: Options) -> bool:
    try:
        return for_wgmma(stage, gpu, options).left.dtype is F32
    except ScheduleError:
        return False


def to_tf32(x: Expr) -> Expr:
    """The nearest tf32, and the even one at a tie. A tensor core would truncate, which biases every product alike.

    This is Veltkamp's splitting: with c = x * (2^13 + 1), c - (c - x) is x rounded to 11 bits. Unlike masking the bits,
    it is x over the reals, so a replay can hold the result to the func as written.
    """

    def number(value: float) -> Expr:
        return const(value, F32)

    size = op("abs", x)
    large = size > number(2.0**100)  # c would overflow, so scale by a power of two
    scaled = x * op("select", large, number(2.0**-16), number(1))
    wide = scaled * number(2**_DROPPED_BITS + 1)
    rounded = (wide - (wide - scaled)) * op("select", large, number(2.0**16), number(1))
    shift = number(1.5 * 2.0 ** (_DROPPED_BITS - 126))  # subnormals are evenly spaced, as the floats around this are
    rounded = op("select", size < number(2.0**-126), x + shift - shift, rounded)
    return op("select", size > number(_LARGEST), x, rounded)  # truncated, so what is finite stays so


def _through_copy(func: Func, stage: Stage, load: Load, suffix: str, change: Callable[[Expr], Expr]) -> Func:
    """The func with one of a stage's loads reading a new buffer, which holds `change` of each element."""
    namer, source = Namer(func), load.buffer
    copy = source.but(name=namer.name(f"{source.name}_{suffix}"), scope="global", layout=Layout())
    axes = axes_over(namer, source.shape)
    place = tuple(axis.var for axis in axes)
    filling = everywhere(namer, Block(namer.block(copy.name), axes, (Store(copy, place, change(source[place])),)))

    def redirect(node: Node) -> Node | None:
        same = isinstance(node, Load) and substitute(node, stage.block.bindings) == load
        return node.but(buffer=copy) if same else None

    def place_copy(nest: Stmt) -> Body:
        found = Stage.of(nest)
        return (*filling, rewrite(nest, redirect)) if found and found.name == stage.name else (nest,)

    return func.but(body=map_children(func.body, place_copy), scratch=(*func.scratch, copy))

"""The passes that turn any valid scheduled func into launches of per-thread code."""

from __future__ import annotations

from functools import partial

from refcomp.jit_cuda.lowering.conversions import convert_codes
from refcomp.jit_cuda.lowering.dynamic_threads import split_dynamic_threads
from refcomp.jit_cuda.lowering.launches import form_launches
from refcomp.jit_cuda.lowering.reductions import defer_thread_reductions, reduce_across_threads
from refcomp.jit_cuda.lowering.versioning import version_tiles
from refcomp.jit_cuda.lowering.wide_accesses import widen_accesses
from refcomp.jit_cuda.target import Gpu
from refcomp.lowering import erase_blocks, guard_accesses, place_allocations, simplify_func, unswitch_vectors
from refcomp.spec.backend import Pass


def passes(target: Gpu) -> tuple[Pass, ...]:
    """The passes, in order. Only `form_launches` changes what a bound loop means."""
    return (
        Pass("split_dynamic_threads", split_dynamic_threads),
        Pass("defer_thread_reductions", defer_thread_reductions),
        Pass("erase_blocks", erase_blocks),
        Pass("place_allocations", place_allocations),
        Pass("guard_accesses", guard_accesses),
        Pass("reduce_across_threads", reduce_across_threads, exact=False),
        Pass("simplify", simplify_func),
        Pass("version_tiles", version_tiles),
        Pass("unswitch_vectors", unswitch_vectors),
        Pass("convert_codes", convert_codes),
        Pass("form_launches", partial(form_launches, target=target)),
        Pass("widen_accesses", widen_accesses, on_lowered=True),
    )

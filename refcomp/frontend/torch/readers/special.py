"""Readers of special functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from refcomp import ops
from refcomp.frontend.torch.call import Call, Reader, Readers, opmath, typed
from refcomp.spec.dtypes import F64
from refcomp.spec.tensor import Tensor

reads = Readers()


def _of(function: Callable[..., Tensor], **options: object) -> Reader:
    return lambda call, *given: function(*(opmath(x, call.dtype) for x in given), **options)


for _name in ("erfc", "erfinv", "lgamma", "digamma"):
    reads(_name)(_of(ops.OPERATORS[_name]))
reads("special_erfcx")(_of(ops.erfc, scaled=True))
reads("special_ndtri")(_of(lambda p: ops.erfinv(p.astype(F64) * 2, True) * -math.sqrt(2)))
reads("special_zeta special_zeta.self_scalar special_zeta.other_scalar")(_of(ops.zeta))
reads("igamma")(_of(ops.incomplete_gamma))
reads("igammac")(_of(ops.incomplete_gamma, upper=True))
for _order, _plain in enumerate(("i0", "special_i1")):
    _bessel = partial(_of, ops.bessel, order=_order)
    reads(f"special_bessel_j{_order}")(_bessel(kind="j"))
    reads(f"special_bessel_y{_order}")(_bessel(kind="y"))
    reads(f"{_plain} special_modified_bessel_i{_order}")(_bessel(kind="i"))
    reads(f"special_i{_order}e")(_bessel(kind="i", scaled=True))
    reads(f"special_modified_bessel_k{_order}")(_bessel(kind="k"))
    reads(f"special_scaled_modified_bessel_k{_order}")(_bessel(kind="k", scaled=True))


@reads("special_spherical_bessel_j0")
def spherical_bessel(call: Call, x: Tensor) -> Tensor:
    y = opmath(x, call.dtype)
    return ops.where(ops.equal(y, 0), 1, ops.where(ops.equal(ops.absolute(y), math.inf), 0, ops.sin(y) / y))


@reads("polygamma")
def polygamma(call: Call, order: int, x: Tensor) -> Tensor:
    y = typed(x, call.dtype).astype(F64)
    return (
        ops.zeta(typed(order + 1, F64), y) * float((-1) ** (order + 1) * math.factorial(order))
        if order
        else ops.digamma(y)
    )

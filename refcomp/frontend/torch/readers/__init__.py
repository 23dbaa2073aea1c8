"""How each ATen operator is said in refcomp's operators. One that is not here is left to torch's decompositions.

A reader takes the `Call`, and then the arguments of the overload's schema. It returns a tensor or several. The caller
rounds each to the dtype that torch gives it and restores axes of extent 1, and calls no reader for empty results.
"""

from types import MappingProxyType

from refcomp.frontend.torch.readers import (
    control,
    images,
    indexing,
    linalg,
    networks,
    ordering,
    pointwise,
    products,
    reductions,
    shapes,
    special,
)

FAMILIES = pointwise, special, reductions, shapes, indexing, ordering, products, linalg, networks, images, control
READERS = MappingProxyType({name: reader for family in FAMILIES for name, reader in family.reads.items()})

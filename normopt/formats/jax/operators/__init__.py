"""The lowering: for each ATen operator, a function that takes a `Call` and then the operator's own arguments.

torch decomposes whatever is not listed, so an entry is either in Core ATen or does better than its decomposition.
"""

from normopt.formats.jax.operators import (
    indexing,
    norms,
    pointwise,
    pooling,
    products,
    reductions,
    resizing,
    sampling,
    shapes,
    sizes,
)

OPERATORS = {
    name: entry
    for family in (indexing, norms, pointwise, pooling, products, reductions, resizing, sampling, shapes, sizes)
    for names, entry in family.ENTRIES.items()
    for name in names.split()
}

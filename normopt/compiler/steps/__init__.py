"""The kinds of step that a plan is made of. Each file also says which operators become its steps."""

from normopt.compiler.steps import (  # noqa: F401
    argmax_pool,
    attention,
    boxes,
    check,
    convolution,
    float64,
    functions,
    gru,
    images,
    indexing,
    layout,
    narrow,
    pointwise,
    recurrent,
    rows,
    sampling,
    scatter,
    statistics,
    volumes,
    windows,
)

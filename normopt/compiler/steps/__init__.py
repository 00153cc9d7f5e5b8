"""The kinds of step that a plan is made of. Each file also says which operators become its steps."""

from normopt.compiler.steps import (  # noqa: F401
    attention,
    boxes,
    convolution,
    functions,
    images,
    indexing,
    layout,
    narrow,
    pointwise,
    recurrent,
    rows,
    statistics,
    windows,
)

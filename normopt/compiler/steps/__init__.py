"""The kinds of step that a plan is made of. Each file also says which operators become its steps."""

from normopt.compiler.steps import attention, convolution, images, layout, narrow, pointwise, rows  # noqa: F401

"""Tidy an ONNX graph with onnxscript's passes, but with a choice of its rules.

Its own `optimize` takes any constant within 1e-8 of zero for zero, and so drops the epsilon of `x / (norm + 1e-8)`,
which no probe of noise would show. Its rule for pairs of slices also takes time quadratic in the size of the graph.
"""

import onnxscript.optimizer
from onnxscript import ir
from onnxscript.rewriter import RewritePass, pattern
from onnxscript.rewriter.rules import common

_MOST_ROUNDS = 4


def _identity_rules() -> list[pattern.RewriteRule]:
    zero, one = (pattern.Constant(value, rel_tol=0, abs_tol=0) for value in (0, 1))
    patterns = (
        lambda op, x: op.Add(x, zero),
        lambda op, x: op.Add(zero, x),
        lambda op, x: op.Mul(x, one),
        lambda op, x: op.Mul(one, x),
        lambda op, x: op.Div(x, one),
    )
    return [pattern.RewriteRule(found, lambda op, x: op.Identity(x)) for found in patterns]


_RULES = [
    *_identity_rules(),
    common.collapse_slice_rule,
    common.collapse_slice2_rule,
    common.materialize_reshape_shape_rule,
    common.cast_constant_of_shape_rule,
    common.no_op_cast_rule,
    common.no_op_expand_rule,
    common.flatten_to_reshape_rule,
    common.reshape_reshape_rule,
    common.no_op_transpose_rule,
    common.transpose_transpose_rule,
    common.unsqueeze_unsqueeze_rule,
    common.squeeze_reshape_1d_rule,
    common.no_op_dynamic_scatter_nd_rule,
    common.no_op_static_scatter_nd_rule,
    common.normalize_pad_format_conv_rule,
    common.fuse_pad_into_conv_rule,
    common.fuse_batchnorm_into_conv_rule,
    common.fuse_batchnorm_into_gemm_rule,
    common.remove_optional_bias_from_conv_rule,
    common.remove_optional_bias_from_gemm_rule,
]


def clean_up(model: ir.Model) -> None:
    passes = ir.passes.common
    onnxscript.optimizer.inline(model)
    for number in range(_MOST_ROUNDS):
        folded = onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True).modified
        passes.RemoveUnusedNodesPass()(model)
        rewritten = RewritePass(_RULES)(model).modified
        ir.passes.Sequential(
            passes.RemoveUnusedNodesPass(),
            passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
            passes.LiftSubgraphInitializersToMainGraphPass(),
            passes.DeduplicateInitializersPass(),
            passes.CommonSubexpressionEliminationPass(),
            passes.OutputFixPass(),
            passes.NameFixPass(),
        )(model)
        if number == 0:  # knowing more shapes lets the next round drop the Shape nodes that a dynamic batch brings
            passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
        elif not (folded or rewritten):
            break
    passes.RemoveUnusedOpsetsPass()(model)

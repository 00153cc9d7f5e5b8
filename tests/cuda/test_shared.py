"""Tests of the CPU kernels that the Triton kernels pass as they stand."""

import pytest
from gpu.devices import ON_GPU, THOROUGH
from ops import test_activations as activations
from ops import test_batch_norm as batch_norm
from ops import test_gradients as gradients
from ops import test_group_norm as group_norm
from ops import test_pooling as pooling
from ops import test_renorm as renorm
from ops import test_tracing as tracing
from ops import test_variance as variance

pytestmark = pytest.mark.usefixtures("triton_for_native")

SHARED = [
    activations.test_nan_and_inf,
    batch_norm.test_half_precision_does_not_overflow,
    batch_norm.test_nan_and_inf_stay_in_their_channel,
    gradients.test_second_derivatives,
    group_norm.test_nan_and_inf_stay_in_their_group,
    group_norm.test_one_value_per_group_gives_the_bias,
    pooling.test_nan_and_inf_stay_in_their_windows,
    pooling.test_the_layout_is_torchs,
    renorm.test_gradient_at_zeros_and_ties,
]
# Seconds in the interpreter.
LARGE = [
    gradients.test_batched_gradients,
    gradients.test_hooks_may_change_the_layout_of_saved_tensors,
    group_norm.test_outliers_where_the_pivot_is_sampled,
    renorm.test_nan_inf_and_zero,
    tracing.test_inference_mode,
    variance.test_half_precision_does_not_overflow,
    variance.test_older_spellings,
]
# Minutes in the interpreter, and hundreds of compilations on a GPU.
SLOW = [
    activations.test_every_16_bit_value_converts_and_rounds_as_in_torch,
    batch_norm.test_any_subset_of_gradients,
    batch_norm.test_every_activation_in_every_mode,
    batch_norm.test_matches_float64,
    gradients.test_kernels_agree_with_finite_differences,
    group_norm.test_group_norm_matches_float64,
    group_norm.test_large_groups_and_many_channels,
    group_norm.test_standardize_weight_matches_float64,
    group_norm.test_standardize_weight_on_either_backend,
    pooling.test_half_precision_does_not_overflow,
    pooling.test_many_channels_large_windows_and_no_batch,
    pooling.test_matches_float64,
    renorm.test_large_tensors,
    renorm.test_matches_float64,
    renorm.test_powers_that_leave_the_range_of_a_float,
    variance.test_a_constant_has_no_variance_and_no_gradient,
]

for _test in SHARED + LARGE * (ON_GPU or THOROUGH) + SLOW * THOROUGH:
    globals()[_test.__name__.replace("test", _test.__module__.rpartition(".")[2], 1)] = _test

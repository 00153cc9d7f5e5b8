"""Whether anything is recording or transforming torch's operators on this thread."""

from torch._C import (
    _are_functorch_transforms_active,
    _autograd,
    _current_graph_task_id,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


def observer() -> str | None:
    """What is watching torch's operators and would miss a kernel, if anything is."""
    if _is_tracing():
        return "torch.jit.trace is recording"
    dispatch_mode = _len_torch_dispatch_stack() and not _only_draws()
    if (_is_torch_function_mode_enabled() and not _only_harmless_modes()) or dispatch_mode:
        return "a torch function or dispatch mode is active, as under torch.export"
    if _are_functorch_transforms_active():
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    return None


def is_transforming() -> bool:
    """Whether the code is being compiled, exported or traced, or runs under torch.func."""
    return is_compiling() or _is_tracing() or _are_functorch_transforms_active()


def saves_through_hooks() -> bool:
    """As inside `torch.utils.checkpoint`, which runs the code again, and expects the same tensors to be saved."""
    return _autograd._top_saved_tensors_default_hooks(True) is not None


def in_backward_pass() -> bool:
    return _current_graph_task_id() != -1


def _only_harmless_modes() -> bool:
    """The default device is a mode too, and so is the rerouting of a module's calls. Neither records anything."""
    modes = _get_current_function_mode_stack()
    return all(type(mode) is DeviceContext or getattr(mode, "lets_kernels_run", False) for mode in modes)


def _only_draws() -> bool:
    """The checks watch a noisy model's random draws, and must still see the kernels that it will run on."""
    return all(getattr(mode, "lets_kernels_run", False) for mode in _get_current_dispatch_mode_stack())

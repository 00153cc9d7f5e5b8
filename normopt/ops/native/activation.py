"""An activation on its own, for inference on channels_last float32 images."""

from types import ModuleType

from torch import Tensor, get_num_threads

from normopt.ops.native import memory
from normopt.ops.native.guards import activation_code, check_inference, image


def activate(kernels: ModuleType, x: Tensor, act: str | None) -> Tensor:
    check_inference(x)
    x_at, shape = image(kernels, x)
    activation = activation_code(act)
    y = memory.allocate(kernels, memory.channels_last(*shape))
    kernels.activation(x_at, y.data_ptr(), x.numel(), activation, get_num_threads())
    return y

"""The rewrites. To add one, write a Pass in a file of its own and import it here."""
# ruff: noqa: F401

from normopt.passes.base import Pass
from normopt.passes.cpu.compile import Compile
from normopt.passes.cuda.conv_epilogue import ConvEpilogue
from normopt.passes.cuda.cuda_graphs import CudaGraphs
from normopt.passes.cuda.fuse_blocks import FuseBlocks
from normopt.passes.cuda.native_norms import NativeNorms
from normopt.passes.folds.bake_weights import BakeWeights
from normopt.passes.folds.fold_bn import FoldBatchNorm
from normopt.passes.folds.fold_norm_affine import FoldNormAffine
from normopt.passes.folds.fold_scales import FoldScales
from normopt.passes.folds.reparameterize import Reparameterize
from normopt.passes.portable.adaptive_pool import AdaptivePool
from normopt.passes.portable.channels_last import ChannelsLast
from normopt.passes.portable.host_fallbacks import HostFallbacks
from normopt.passes.portable.static_padding import StaticPadding
from normopt.passes.training.stdconv_kernel import StdConvKernel
from normopt.passes.training.stdconv_layernorm import StdConvLayerNorm
from normopt.passes.training.stdconv_split import StdConvSplit
from normopt.passes.training.training_kernels import TrainingKernels
from normopt.passes.training.training_norms import TrainingNorms

PASSES: dict[str, type[Pass]] = {
    cls.name: cls
    for cls in list(globals().values())
    if cls is not Pass and isinstance(cls, type) and issubclass(cls, Pass)
}

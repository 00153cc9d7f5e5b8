"""The rewrites. To add one, write a Pass in a file of its own and list it here."""

from normopt.passes.adaptive_pool import AdaptivePool
from normopt.passes.bake_weights import BakeWeights
from normopt.passes.base import Pass
from normopt.passes.channels_last import ChannelsLast
from normopt.passes.conv_epilogue import ConvEpilogue
from normopt.passes.fold_bn import FoldBatchNorm
from normopt.passes.fold_norm_affine import FoldNormAffine
from normopt.passes.fold_scales import FoldScales
from normopt.passes.fuse_blocks import FuseBlocks
from normopt.passes.fuse_concat import FuseConcat
from normopt.passes.fuse_squeeze_excite import FuseSqueezeExcite
from normopt.passes.host_fallbacks import HostFallbacks
from normopt.passes.native_layers import NativeLayers
from normopt.passes.native_norms import NativeNorms
from normopt.passes.prepack import PrepackConvs, PrepackLinears
from normopt.passes.reparameterize import Reparameterize
from normopt.passes.static_padding import StaticPadding
from normopt.passes.stdconv import StdConvKernel, StdConvLayerNorm, StdConvSplit
from normopt.passes.training_norms import TrainingNorms

PASSES: dict[str, type[Pass]] = {
    cls.name: cls
    for cls in (
        Reparameterize,
        BakeWeights,
        StdConvLayerNorm,
        StdConvSplit,
        StdConvKernel,
        TrainingNorms,
        FoldBatchNorm,
        FoldScales,
        FoldNormAffine,
        StaticPadding,
        AdaptivePool,
        HostFallbacks,
        ChannelsLast,
        FuseSqueezeExcite,
        PrepackConvs,
        ConvEpilogue,
        PrepackLinears,
        NativeNorms,
        NativeLayers,
        FuseConcat,
        FuseBlocks,
    )
}

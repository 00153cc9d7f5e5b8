"""Tiny models for trying normopt, named on the command line as `sample:NAME`. They ship no weights."""

from collections.abc import Callable

from normopt.sample_models.classifiers import tiny_bit, tiny_densenet, tiny_nfnet, tiny_resnet
from normopt.sample_models.custom import tiny_fallbacks, tiny_std_mean
from torch import nn

INPUT_SIZE = (3, 32, 32)

SAMPLES: dict[str, Callable[..., nn.Module]] = {
    factory.__name__: factory
    for factory in (tiny_resnet, tiny_nfnet, tiny_bit, tiny_densenet, tiny_std_mean, tiny_fallbacks)
}

"""Vision models that are not classifiers of photos, as their libraries build them, each with the shape of one input."""

import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import torchvision
from torch import Tensor, nn

from normopt import trees

os.environ |= {"CI": "true", "YOLO_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class MainOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return trees.tensors(self.model(x))[0]


class Recogniser(nn.Module):
    """A CRNN, which reads a line of text."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.Sequential()
        for (inputs, outputs), window in zip(
            itertools.pairwise((1, 64, 128, 256, 256)), ((2, 2), (2, 2), (2, 1), (4, 1)), strict=True
        ):
            self.stages.append(torchvision.ops.Conv2dNormActivation(inputs, outputs, inplace=False, bias=True))
            self.stages.append(nn.MaxPool2d(window))
        self.lstm = nn.LSTM(256, 256, num_layers=2, batch_first=True, bidirectional=True)
        self.letters = nn.Linear(512, 96)

    def forward(self, x: Tensor) -> Tensor:
        columns, _ = self.lstm(self.stages(x)[:, :, 0].mT)
        return self.letters(columns).log_softmax(2)


def style_transfer() -> nn.Module:
    def reflected(inputs: int, outputs: int, window: int, stride: int = 1) -> nn.Module:
        return nn.Conv2d(inputs, outputs, window, stride, padding=window // 2, padding_mode="reflect")

    enlarging = functools.partial(nn.ConvTranspose2d, kernel_size=3, stride=2, padding=1, output_padding=1)
    layers: list[Any] = [reflected(3, 32, 7), reflected(32, 64, 3, 2), reflected(64, 128, 3, 2)]
    layers += [*(reflected(128, 128, 3) for _ in range(4)), enlarging(128, 64), enlarging(64, 32)]
    stages = [nn.Sequential(x, nn.InstanceNorm2d(x.out_channels, affine=True), nn.ReLU()) for x in layers]
    return nn.Sequential(*stages, reflected(32, 3, 7), nn.Tanh())


def segformer() -> nn.Module:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    return MainOutput(SegformerForSemanticSegmentation(SegformerConfig(num_labels=19)))


def yolo(name: str) -> nn.Module:
    from ultralytics import YOLO

    return MainOutput(YOLO(f"{name}.yaml").model)


def segmenter(kind: str, encoder: str) -> nn.Module:
    from segmentation_models_pytorch import create_model

    return create_model(kind, encoder, encoder_weights=None, classes=4)


def volume_unet() -> nn.Module:
    from monai.networks.nets import UNet

    return UNet(3, 1, 2, (16, 32, 64, 128), (2, 2, 2), num_res_units=2)


def vae_decoder() -> nn.Module:
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 3, (64, 128, 128), layers_per_block=1)


KINDS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "SegFormer-B0": (segformer, (3, 256, 256)),
    "LinkNet": (functools.partial(segmenter, "linknet", "resnet18"), (3, 256, 256)),
    "FPN": (functools.partial(segmenter, "fpn", "resnet34"), (3, 256, 256)),
    "YOLO11n": (functools.partial(yolo, "yolo11n"), (3, 640, 640)),
    "YOLO11n-seg": (functools.partial(yolo, "yolo11n-seg"), (3, 320, 320)),
    "UNet-3D": (volume_unet, (1, 64, 64, 64)),
    "r2plus1d_18": (torchvision.models.video.r2plus1d_18, (3, 4, 56, 56)),
    "VAE-decoder": (vae_decoder, (4, 24, 24)),
    "CRNN": (Recogniser, (1, 32, 256)),
    "style-transfer": (style_transfer, (3, 192, 192)),
    "shufflenet_v2_x1_0": (torchvision.models.shufflenet_v2_x1_0, (3, 224, 224)),
}

"""Models of other libraries, as their users build them, with seeded weights. Nothing is downloaded."""

import os

os.environ |= {"CI": "true", "YOLO_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import torch

from normopt.graph.calls import join
from normopt.models.seeding import seed_weights


def yolo():
    from ultralytics.nn.tasks import DetectionModel

    return DetectionModel("yolo11n.yaml", verbose=False)


def smp(name, encoder="resnet18"):
    import segmentation_models_pytorch

    return getattr(segmentation_models_pytorch, name)(encoder, encoder_weights=None, classes=3)


def hugging_face(name, config, **options):
    import transformers

    return getattr(transformers, name)(getattr(transformers, config)(**options))


def detr():
    import transformers

    backbone = transformers.ResNetConfig(depths=[1, 1, 1, 1], out_features=["stage4"])
    return hugging_face(
        "DetrForObjectDetection", "DetrConfig", backbone_config=backbone, encoder_layers=2, decoder_layers=2
    )


def clip():
    import open_clip

    vision = {"layers": [1, 1, 1, 1], "width": 32, "image_size": 64, "head_width": 32}
    return open_clip.CLIP(64, vision, {"layers": 1, "width": 64, "heads": 2, "vocab_size": 100, "context_length": 8})


def monai():
    from monai.networks.nets import UNet

    return UNet(2, 3, 2, (8, 16, 32), (2, 2), num_res_units=2, norm="batch")


def diffusers(name):
    import diffusers

    if name == "UNet2DModel":
        blocks = {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        }
    else:
        blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return getattr(diffusers, name)(block_out_channels=(32, 64), layers_per_block=1, **blocks)


SMP = ("Unet", "UnetPlusPlus", "FPN", "DeepLabV3Plus", "Linknet", "PSPNet")
# Each with its library, its builder, the size of its images, and the options of `convert`.
MODELS = {
    "yolo11n": ("ultralytics", yolo, 96, {}),
    **{name: ("segmentation_models_pytorch", lambda name=name: smp(name), 96, {}) for name in SMP},
    "ResNet": (
        "transformers",
        lambda: hugging_face("ResNetForImageClassification", "ResNetConfig", depths=[1] * 4),
        64,
        {},
    ),
    "SegFormer": ("transformers", lambda: hugging_face("SegformerForSemanticSegmentation", "SegformerConfig"), 64, {}),
    "DETR": ("transformers", detr, 96, {}),
    "CLIP": ("open_clip", clip, 64, {"method": "encode_image"}),
    "MONAI": ("monai", monai, 32, {}),
    "VAE": ("diffusers", lambda: diffusers("AutoencoderKL"), 32, {}),
    "UNet2D": ("diffusers", lambda: diffusers("UNet2DModel"), 32, {"kwargs": {"timestep": 10}}),
}


def seeded(build, size, options):
    torch.manual_seed(0)
    model, x = build().eval(), torch.randn(2, 3, size, size)
    seed_weights(model, join((x,), options.get("kwargs"), options.get("method")))
    return model, x

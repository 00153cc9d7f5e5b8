"""What an Ultralytics checkpoint needs beyond its layers. This does not import the library."""

from typing import Any

from normopt.models import pickles
from normopt.models.images import Preprocessing
from normopt.models.pickles import Opaque

# How it was trained, with the user's paths; and the anchors for the last shape that it saw.
_DROPPED = ("args", "pt_path", "yaml", "yaml_file", "criterion", "transforms", "class_weights")
_CACHED = ("anchors", "strides", "shape", "shapes", "valid_mask")
_HEADS = "ultralytics.nn.modules.head."


def is_model(module: Opaque) -> bool:
    return module.origin.startswith("ultralytics.nn.tasks.")


def prepare(model: Opaque, modules: list[Opaque]) -> None:
    """As the library's own export does: each head returns its predictions alone, and computes its anchors anew."""
    for name in _DROPPED:
        model.state.pop(name, None)
    model.state["_modules"].pop("criterion", None)
    for head in (module for module in modules if module.origin.startswith(_HEADS)):
        head.state = {name: x for name, x in head.state.items() if name not in _CACHED}
        head.state |= {"export": True, "dynamic": True}


def labels(model: Opaque) -> list[str] | None:
    names = model.state.get("names")
    if not names or not pickles.is_plain(names) or not isinstance(names, dict | list):
        return None
    return [str(names[index]) for index in (sorted(names) if isinstance(names, dict) else range(len(names)))]


def preprocessing(model: Opaque, trained_with: Any) -> Preprocessing:
    """RGB from 0 to 1, at the size that it was trained at. A classifier crops, and the others pad."""
    classifies = model.origin.endswith("ClassificationModel")
    size = trained_with.get("imgsz") if isinstance(trained_with, dict) else None
    size = size or (224 if classifies else 640)
    height, width = (size, size) if isinstance(size, int) else (size[0], size[-1])
    config = model.state.get("yaml") or {}
    channels = config.get("channels", config.get("ch", 3))
    return Preprocessing(
        (channels, height, width), (0.0,), (1.0,), "bilinear", 1.0, "center" if classifies else "border"
    )

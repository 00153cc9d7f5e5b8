"""What an Ultralytics checkpoint needs beyond its layers. This does not import the library."""

import re
from typing import Any

from normopt.models.pickles import Opaque

_TRAINING = ("pt_path", "yaml", "yaml_file", "criterion", "transforms", "class_weights")  # some hold the user's paths
_CACHED = ("anchors", "strides", "shape", "shapes", "valid_mask")  # for the last shape that a head saw
_HEADS = re.compile(r"ultralytics\.nn\.modules\.(head\.\w+|Detect|Segment|Pose|Classify)")  # the bare names are 8.0's


def is_model(module: Opaque) -> bool:
    return module.origin.startswith("ultralytics.nn.tasks.")


def input_shape(model: Opaque, trained_with: Any) -> tuple[int, ...]:
    """A batch at the size that it was trained at."""
    size = trained_with.get("imgsz") if isinstance(trained_with, dict) else None
    size = size or (224 if model.origin.endswith("ClassificationModel") else 640)
    config = model.state.get("yaml") or {}
    return (
        2,
        config.get("channels", config.get("ch", 3)),
        *((size, size) if isinstance(size, int) else (size[0], size[-1])),
    )


def own_scaling(model: Opaque) -> list[str]:
    """A notice, for a classifier that does not take RGB from 0 to 1."""
    steps = (getattr(model.state.get("transforms"), "state", None) or {}).get("transforms", ())
    for step in (step for step in steps if step.origin.endswith(".Normalize")):
        mean, std = (",".join(f"{float(x):g}" for x in step.state[name]) for name in ("mean", "std"))
        if (mean, std) != ("0,0,0", "1,1,1"):
            return [f"This classifier normalises its photos. For those, pass --mean {mean} --std {std}."]
    return []


def prepare(model: Opaque, modules: list[Opaque], shape: tuple[int, ...]) -> None:
    """As the library's own export does: each head returns its predictions alone, and computes its anchors anew."""
    model.state = {name: x for name, x in model.state.items() if name not in _TRAINING}
    model.state["args"] = {"imgsz": list(shape[2:])}
    for name in ("criterion", "clip_model"):  # the second has already made a YOLO-World's class embeddings
        model.state["_modules"].pop(name, None)
    for head in (module for module in modules if _HEADS.fullmatch(module.origin)):
        head.state = {name: x for name, x in head.state.items() if name not in _CACHED}
        head.state |= {"export": True, "dynamic": True}

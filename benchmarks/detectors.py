"""Time two whole detectors on photos of varied aspect ratio, beside ONNX Runtime on a file with open axes.

Usage: python benchmarks/detectors.py prepare FOLDER          builds and exports what FOLDER lacks
       python benchmarks/detectors.py time FOLDER [PHOTOS]    on an idle machine; writes FOLDER/detectors.json

Without a folder of photos, the images are seeded. Each is cut to one of several aspect ratios.
"""

import functools
import json
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor, nn
from torchvision.transforms.functional import to_tensor

import normopt
from normopt.models.loading import load_model

THREADS = 2
# Width and height, as cameras and the web give them. The first is the example of the conversion and of the export.
SIZES = (640, 480), (427, 640), (640, 360), (500, 375), (612, 612), (480, 640), (640, 427), (640, 512), (333, 500)


def photos(folder: Path | None, count: int) -> list[Image.Image]:
    if folder:
        paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
        if not paths:
            sys.exit(f"{folder} holds no JPEG or PNG file.")
        found = [Image.open(paths[n * len(paths) // count]).convert("RGB") for n in range(count)]
    else:
        noise = np.random.default_rng(0).integers(0, 256, (count, 24, 24, 3), dtype=np.uint8)
        found = list(map(Image.fromarray, noise))
    return [ImageOps.fit(image, SIZES[n % len(SIZES)]) for n, image in enumerate(found)]


class FasterRcnn:
    name, calls = "fasterrcnn_mobilenet_v3_large_fpn", 27
    _CANDIDATES, _DETECTIONS = 1000, 150  # that pass each stage's threshold, for the example

    def build(self) -> nn.Module:
        """Seeded weights would pass every anchor, and call no box background. Two biases make the counts usual."""
        settings: dict[str, Any] = {"random_weights": True, "arguments": {"frozen_eps": 1e-5}}
        model: Any = load_model(f"torchvision:{self.name}", **settings).module
        head, predictor, example = model.rpn.head, model.roi_heads.box_predictor, self.arguments(photos(None, 1)[0])

        def logits_of(module: nn.Module) -> Any:
            seen = []
            with module.register_forward_hook(lambda module, inputs, output: seen.append(output[0])):
                model(**example)
            return seen[0]

        def logit(probability: float) -> float:
            return math.log(probability / (1 - probability))

        objectness = torch.cat([level.flatten() for level in logits_of(head)])
        head.cls_logits.bias += logit(model.rpn.score_thresh) - objectness.topk(self._CANDIDATES).values[-1]
        classes = logits_of(predictor)
        odds = classes[:, 1:] - classes[:, :1]
        predictor.cls_score.bias[0] += odds.flatten().topk(self._DETECTIONS).values[-1] - logit(0.07)
        return model

    def arguments(self, photo: Image.Image) -> dict[str, Any]:
        return {"images": [to_tensor(photo)]}

    def export(self, model: nn.Module, example: Mapping[str, Any], path: Path) -> None:
        """With the tracing exporter, for which torchvision's detectors are written."""
        names: dict[str, Any] = {"input_names": ["image"], "output_names": ["boxes", "labels", "scores"]}
        torch.onnx.export(model, (example["images"],), path, dynamo=False, dynamic_axes={"image": [1, 2]}, **names)

    def feeds(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {"image": arguments["images"][0].numpy()}

    def scores(self, output: Any) -> Tensor:
        return torch.from_numpy(output[2]) if len(output) == 3 else output[0]["scores"]


class Detr:
    name, calls = "facebook/detr-resnet-50", 9

    @functools.cached_property
    def processor(self) -> Any:
        return transformers.AutoImageProcessor.from_pretrained(self.name)

    def build(self) -> nn.Module:
        return transformers.AutoModelForObjectDetection.from_pretrained(self.name).eval()

    def arguments(self, photo: Image.Image) -> dict[str, Any]:
        return dict(self.processor(photo, return_tensors="pt"))

    def export(self, model: nn.Module, example: Mapping[str, Any], path: Path) -> None:
        open_ = torch.export.Dim.AUTO
        sides = {"pixel_values": {2: open_, 3: open_}, "pixel_mask": {1: open_, 2: open_}}
        torch.onnx.export(model, (), path, kwargs=example, dynamic_shapes=sides, external_data=False, verbose=False)

    def feeds(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: x.numpy() for name, x in arguments.items()}

    def scores(self, output: Any) -> Tensor:
        return torch.as_tensor(output[0]).softmax(-1)


DETECTORS = FasterRcnn(), Detr()


def prepare(detector: Any, folder: Path) -> None:
    """A bundle, and beside it a plain export of the original."""
    bundle, plain = folder / "bundle", folder / "plain.onnx"
    if bundle.exists() and plain.exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    model, example = detector.build(), detector.arguments(photos(None, 1)[0])
    if not plain.exists():
        detector.export(model, example, partial := folder / "partial.onnx")
        partial.rename(plain)
    if not bundle.exists():
        normopt.convert(model, (), kwargs=example, tune=False).save(bundle, [])


def race(detector: Any, folder: Path, pictures: Path | None) -> dict[str, Any]:
    """The seconds of each call after the example's, so that whatever a new size costs is counted."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(folder / "plain.onnx", options)
    module = normopt.load(folder / "bundle", model=detector.build())
    runners: dict[str, Callable[[Mapping[str, Any]], Any]] = {
        "module": lambda arguments: module(**arguments),
        "ONNX Runtime": lambda arguments: session.run(None, detector.feeds(arguments)),
    }
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    gaps, counts = [], []
    for arguments in map(detector.arguments, photos(pictures, 1 + detector.calls)):
        scores = []
        for name, run in runners.items():
            time.sleep(0.1)  # the last one's threads stop spinning
            start = time.perf_counter()
            output = run(arguments)
            seconds[name].append(time.perf_counter() - start)
            scores.append(detector.scores(output))
        counts.append([len(x) for x in scores])
        if scores[0].shape == scores[1].shape and scores[0].numel():
            gaps.append(float((scores[0] - scores[1]).abs().max()))
    ours, theirs = (found[1:] for found in seconds.values())
    return {
        "ratio": sum(theirs) / sum(ours),
        "median ratio": statistics.median(b / a for a, b in zip(ours, theirs, strict=True)),
        "largest gap between scores": max(gaps, default=None),
        "seconds": dict(zip(runners, (ours, theirs), strict=True)),
        "results": counts,
    }


def main(step: str, folder: str, pictures: str | None = None) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    results = {}
    for detector in DETECTORS:
        prepare(detector, own := Path(folder) / detector.name.split("/")[-1])
        if step == "time":
            found = results[detector.name] = race(detector, own, Path(pictures) if pictures else None)
            print(detector.name, {name: x for name, x in found.items() if isinstance(x, float)}, flush=True)
            (Path(folder) / "detectors.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4) or sys.argv[1] not in ("prepare", "time"):
        sys.exit(__doc__)
    main(*sys.argv[1:])

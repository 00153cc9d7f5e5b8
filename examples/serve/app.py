"""A WSGI app: POST a photo, and get its likeliest classes as JSON."""

import io
import json
from http import HTTPStatus
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

import numpy as np
from PIL import ExifTags, Image

import normopt_runtime

TOP = 3
MOST_BYTES = 20_000_000
MOST_PIXELS = 64_000_000
Image.MAX_IMAGE_PIXELS = None  # `prepare` applies MOST_PIXELS instead
TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180, 4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE, 6: Image.Transpose.ROTATE_270, 7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}  # fmt: skip

model = normopt_runtime.load("model.normopt")
record = model.preprocessing or {}
if not record.get("embedded"):
    raise SystemExit("model.normopt does not normalise its own pixels. Convert it with --embed-preprocessing.")
_, side, width = record["input_size"]
if "library" in record or record["crop_mode"] != "center" or record["crop_pct"] > 1 or side != width:
    raise SystemExit(f"app.py makes timm's central square. Rewrite `prepare` for this model's steps: {record}")
resampling = Image.Resampling[record["interpolation"].upper()]

# A call before the fork: what it sets up is then shared, and a file that does not fit fails now.
trial = model(np.zeros((1, side, side, 3), np.uint8))
if not (isinstance(trial, np.ndarray) and trial.ndim == 2):
    raise SystemExit(f"app.py serves a classifier. Rewrite `classify` for this model's outputs: {model}")
labels = model.labels or [str(n) for n in range(trial.shape[1])]


class Rejected(Exception):
    """Holds the status and the message for a request that is at fault."""


def read_body(environ: WSGIEnvironment) -> bytes:
    if environ["REQUEST_METHOD"] != "POST":
        raise Rejected(405, "Send a photo by POST.")
    body = environ["wsgi.input"].read(MOST_BYTES + 1)
    if len(body) > MOST_BYTES:
        for _ in range(10):  # many clients read no answer until they have sent it all
            environ["wsgi.input"].read(MOST_BYTES)
        raise Rejected(413, f"The body has more than {MOST_BYTES:,} bytes.")
    if not body:
        raise Rejected(400, "The body is empty. Send the photo's bytes.")
    return body


def prepare(body: bytes) -> np.ndarray:
    """The pixels that timm's evaluation transform would normalise, of the upright photo."""
    try:
        photo: Image.Image = Image.open(io.BytesIO(body), formats=["JPEG", "PNG", "WEBP"])
        short = int(side / record["crop_pct"])
        if max(photo.width * photo.height, short**2 * max(photo.size) / min(photo.size)) > MOST_PIXELS:
            raise Rejected(413, f"The photo has more than {MOST_PIXELS:,} pixels, as it is or once it is resized.")
        photo.load()
        turn = TURNS.get(photo.getexif().get(ExifTags.Base.Orientation, 1))
    except (Rejected, MemoryError):
        raise
    except Exception:  # Pillow's decoders have no one error for a damaged file
        raise Rejected(400, "The body is not a whole JPEG, PNG or WebP photo.") from None
    if turn is not None:
        photo = photo.transpose(turn)
    if photo.mode.startswith("I"):  # 16-bit grey, which `convert` would clip, not scale
        photo = photo.point(lambda level: level / 257 + 0.5)
    photo = photo.convert("RGB").resize([int(short * n / min(photo.size)) for n in photo.size], resampling)
    left, top = (round((n - side) / 2) for n in photo.size)
    return np.asarray(photo.crop((left, top, left + side, top + side)))


def classify(pixels: np.ndarray) -> list[dict[str, Any]]:
    (logits,) = model(pixels[None])
    scores = np.exp(logits - logits.max())
    scores /= scores.sum()
    return [
        {"class": int(n), "label": labels[n], "score": round(float(scores[n]), 6)} for n in (-scores).argsort()[:TOP]
    ]


def application(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    try:
        status, answer = 200, {"classes": classify(prepare(read_body(environ)))}
    except Rejected as error:
        status, answer = error.args[0], {"error": error.args[1]}
    text = json.dumps(answer, allow_nan=False).encode() + b"\n"
    headers = [("Content-Type", "application/json"), ("Content-Length", str(len(text))), ("Allow", "POST")]
    start_response(f"{status} {HTTPStatus(status).phrase}", headers)
    return [text]

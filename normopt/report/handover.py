"""What somebody needs who is given a file: what it takes and returns, and the lines that run it."""

import dataclasses
import json

from normopt import trees
from normopt.formats import FORMATS
from normopt.formats.subject import input_names
from normopt.models import transforms
from normopt.models.images import image_size
from normopt.models.loading import LoadedModel
from normopt.report.records import FileReport, Photos

_PHOTO = "photo.jpg"


def photos_of(loaded: LoadedModel, embedded: bool) -> Photos | None:
    """None if no input can be a photo. Without a config, only one of one or three channels counts as that."""
    tensors, names, record = trees.tensors(loaded.example), input_names(loaded.example), loaded.preprocessing
    channels = (record.input_size[0],) if record else (1, 3)
    sizes = {n: size for n, x in enumerate(tensors) if (size := image_size(x)) and "mask" not in names[n]}
    if not (images := [n for n, size in sizes.items() if size[0] in channels and size[0] in transforms.MODES]):
        return None
    size = sizes[images[0]]
    used = (record or transforms.Preprocessing(size)).at(size)
    masks = [n for n, x in enumerate(tensors) if names[n] == "pixel_mask" and x.shape[1:] == size[1:]]
    images = [n for n in images if tensors[n].shape == tensors[images[0]].shape][: used.frames]
    return Photos(dataclasses.asdict(used), record is None, embedded, images, masks[0] if masks else None)


def facts(file: FileReport) -> list[tuple[str, str]]:
    rows = [("takes", port.text()) for port in file.inputs] + [("returns", port.text()) for port in file.outputs]
    rows += [("fixed", f"{name} = {value}") for name, value in file.frozen.items()]
    return rows + ([("opset", f"{file.opset} (IR version {file.ir_version})")] if file.opset else [])


def usage(file: FileReport, path: str, photos: Photos | None = None) -> str | None:
    """Python that runs the file without normopt: on a photo if it takes one. Other inputs are zeros, and masks ones."""
    if not (template := FORMATS[file.format].opening):
        return None
    batch = 1 if photos and file.dynamic_batch else None
    shapes = [
        tuple(batch if batch and name == "batch" else size for size, name in zip(shape, port.shape, strict=True))
        for shape, port in zip(file.example_shapes, file.inputs, strict=True)
    ]
    ports = [
        (port, size, "ones" if "mask" in port.name else "zeros") for port, size in zip(file.inputs, shapes, strict=True)
    ]
    arrays = [f'np.{fill}({size}, "{port.dtype}")' for port, size, fill in ports]
    tensors = [f"torch.{fill}({size}, dtype=torch.{port.dtype})" for port, size, fill in ports]
    named = dict.fromkeys(photos.images, "image") if photos else {}
    named |= {photos.mask: "mask"} if photos and photos.mask is not None else {}
    for n, name in named.items():
        dtype = file.inputs[n].dtype
        arrays[n], tensors[n] = f'{name}.astype("{dtype}")', f"torch.tensor({name}, dtype=torch.{dtype})"
    feed = ", ".join(f"{_quoted(port.name)}: {x}" for port, x in zip(file.inputs, arrays, strict=True))
    run = template.format(path=_quoted(path), arrays=", ".join(arrays), tensors=", ".join(tensors), feed=f"{{{feed}}}")
    if photos is None:
        return run
    first = photos.images[0]
    lines = (
        _preparing(photos, shapes[first], "float" not in file.inputs[first].dtype, file.format == "native")
        + run.splitlines()
    )
    imports = [line for line in lines if line.startswith(("import ", "from "))]
    imports = ["import numpy as np"] * ("numpy as np" not in run) + imports
    imports.sort(key=lambda line: (line.startswith("from"), line))
    return "\n".join([*imports, *(line for line in lines if line not in imports)])


def training_usage(file: FileReport, path: str) -> list[str]:
    """It goes on from the lines for the program beside it."""
    inputs = ", ".join(
        f'np.zeros({tuple(shape)}, "{port.dtype}")'
        for port, shape in zip(file.inputs, file.example_shapes, strict=True)
    )
    return [
        f"step = jax.export.deserialize(bytearray(pathlib.Path({_quoted(path)}).read_bytes())).call",
        *(f'{name} = safetensors.numpy.load_file(folder / "{name}.safetensors")' for name in ("parameters", "buffers")),
        f"output, new_buffers = step(parameters, buffers, jax.random.PRNGKey(0), {inputs})",
    ]


def _preparing(photos: Photos, shape: tuple[int, ...], raw: bool, avoids_torch: bool) -> list[str]:
    """The lines that make `image` and `mask` for an input of this shape. One that is `raw` takes 0 to 255."""
    record = transforms.from_table(photos.preprocessing)
    channels, height, width = size = record.input_size
    mode, has_mask = transforms.MODES[channels], photos.mask is not None
    lines = [
        "from PIL import Image, ImageOps",
        f'photo = ImageOps.exif_transpose(Image.open("{_PHOTO}")).convert("{mode}")',
    ]
    lines += ["# ImageNet's preprocessing is assumed: see --mean and --std."] * (photos.assumed and not raw)
    lines += (avoids_torch and record.code_without_torch(raw)) or record.code(raw)
    if has_mask and not getattr(record, "mask", None):
        lines += ["mask = np.ones_like(image[:, 0])"]
    if record.crop_mode == "pad" and record.fixed_size:
        lines += [f"image = image[:, :, :{height}, :{width}]"] * isinstance(record, transforms.Processor)
        lines += [f"padding = (0, 0), (0, {height} - image.shape[2]), (0, {width} - image.shape[3])"]
        fill = tuple(round(255 * x) for x in record.mean)[:: -1 if record.channel_order == "BGR" else 1]
        if raw and any(fill):  # which the file normalises to zeros
            each = f"np.pad(image[:, n], padding, constant_values=x) for n, x in enumerate({fill})"
            lines += [f"image = np.stack([{each}], 1)"]
        else:
            lines += ["image = np.pad(image, ((0, 0), *padding))"]
        lines += [f"mask = np.pad(mask[:, :{height}, :{width}], padding)"] * has_mask
    if photos.embedded or size != shape[1:]:
        lines += ["image = image.transpose(0, 2, 3, 1).copy()"]
    if shape[0] > 1:
        lines += [f"{name} = {name}.repeat({shape[0]}, 0)" for name in ("image", "mask")[: 1 + has_mask]]
    return lines


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

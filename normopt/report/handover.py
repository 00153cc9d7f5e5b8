"""What somebody needs who is given a file: what it takes and returns, and the lines that run it."""

import json

from normopt.formats import FORMATS
from normopt.report.records import FileReport


def facts(file: FileReport) -> list[tuple[str, str]]:
    rows = [("takes", port.text()) for port in file.inputs] + [("returns", port.text()) for port in file.outputs]
    rows += [("fixed", f"{name} = {value}") for name, value in file.frozen.items()]
    return rows + ([("opset", f"{file.opset} (IR version {file.ir_version})")] if file.opset else [])


def usage(file: FileReport, path: str) -> str | None:
    """Python that runs the file on zeros, without normopt."""
    if not (template := FORMATS[file.format].opening):
        return None

    shapes = [str(tuple(shape)) for shape in file.example_shapes]
    arrays = [f'np.zeros({size}, "{port.dtype}")' for port, size in zip(file.inputs, shapes, strict=True)]
    tensors = [f"torch.zeros({size}, dtype=torch.{port.dtype})" for port, size in zip(file.inputs, shapes, strict=True)]
    feed = ", ".join(f"{_quoted(port.name)}: {x}" for port, x in zip(file.inputs, arrays, strict=True))
    return template.format(path=_quoted(path), arrays=", ".join(arrays), tensors=", ".join(tensors), feed=f"{{{feed}}}")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

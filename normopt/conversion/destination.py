"""The default output folder. Only the same conversion replaces its bundle; another one moves that aside."""

import hashlib
import itertools
import json
import re
import sys
from pathlib import Path

from normopt import trees
from normopt.bundle.manifest import Manifest, checksum, is_damaged
from normopt.bundle.publish import is_vacant
from normopt.conversion.options import Options
from normopt.conversion.recipe import recipe_for
from normopt.errors import InputError
from normopt.models.loading import LoadedModel
from normopt.ops import seals

# These choose the weights and the passes, which count as they turn out; or only how the result is checked.
_INCIDENTAL = {"checkpoint", "checkpoint_key", "ema", "random_weights", "recipe", "skip", "exclude"}
_INCIDENTAL |= {"inputs", "rtol", "atol", "tune", "audit", "strict", "tpu"}


def fingerprint(loaded: LoadedModel, options: Options) -> str:
    """Equal for two conversions of the same code and weights into the same files."""
    settings = {key: value for key, value in vars(options).items() if key not in _INCIDENTAL and value}
    settings |= {"labels": loaded.labels} if options.labels else {}  # and not the name of their file
    recipe = recipe_for(options).to_table()
    described = [loaded.source, _own_code(loaded), settings, recipe["passes"], recipe["exclude"]]
    digest = hashlib.sha256(json.dumps(described, default=repr).encode())
    for x in trees.tensors(loaded.module.state_dict()):
        dense = x.detach().cpu().contiguous()
        digest.update(seals.memory(dense))
    return digest.hexdigest()


def _own_code(loaded: LoadedModel) -> list[str]:
    """The checksums of the files that hold the user's factory and layers."""
    if loaded.source is None or loaded.source.kind != "code":
        return []
    factory = loaded.source.name.rpartition(":")[0] or loaded.source.name  # a compiled program is its own code
    modules = {factory, *(type(layer).__module__ for layer in loaded.module.modules())}
    files = {Path(getattr(sys.modules.get(name), "__file__", None) or factory).expanduser() for name in modules}
    return sorted({checksum(file) for file in files if file.is_file() and "site-packages" not in file.parts})


def usual_folder(model: str, target: str) -> Path:
    location, _, factory = model.rpartition(":")
    name = f"{Path(location).stem}-{factory}" if location.endswith(".py") else model
    return Path("converted", f"{re.sub(r'[^A-Za-z0-9_.]+', '-', name).strip('-.')}-{target}")


def own_folder(usual: Path, conversion: str | None) -> tuple[Path, bool]:
    """`usual`, or the same with a number, for the conversion of this fingerprint; and whether a bundle is there."""
    numbered = sorted(path for path in usual.parent.glob(f"{usual.name}-*") if path.name.split("-")[-1].isdecimal())
    if same := next((folder for folder in (usual, *numbered) if _holds(folder, conversion)), None):
        return same, True
    choices = itertools.chain([usual], (usual.with_name(f"{usual.name}-{number}") for number in itertools.count(2)))
    folder = next(folder for folder in choices if is_vacant(folder) or is_damaged(folder))
    return folder, is_damaged(folder)  # of which every file is kept


def _holds(folder: Path, conversion: str | None) -> bool:
    try:
        return conversion is not None and Manifest.read(folder).fingerprint == conversion
    except InputError:
        return False

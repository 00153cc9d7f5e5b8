"""Refuse an exported file that could run code when it is opened.

torch's loaders trust their input: they unpickle, evaluate size expressions, and load compiled libraries. Files that
normopt writes need none of that, so anything beyond plain tensors and standard operators is turned away first.
"""

import ast
import io
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from normopt.errors import CheckFailed

_PT2_ENTRIES = re.compile(
    r"archive_format|archive_version|byteorder|\.data/(version|serialization_id)|models/model\.json"
    r"|data/(weights|constants)/(weight_\d+|tensor_\d+|model_\w+_config\.json)|data/sample_inputs/model\.pt"
)
_OPERATORS = re.compile(
    r"torch\.ops\.(aten|prims|torchvision)\.(?!from_file|save|_print)\w+\.\w+"
    r"|torch\.ops\.higher_order\.(cond|while_loop|wrap_with_set_grad_enabled|wrap_with_autocast)"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|and_|or_|eq|ne|lt|le|gt|ge)"
    r"|math\.(floor|ceil|trunc|sqrt)|torch\._?sym_[a-z]+"
)
_SIZE_NAMES = re.compile(r"[A-Z][A-Za-z]*|math|torch|min|max|abs|round|floor|ceiling|oo|int_oo|true|false")
_SIZE_ATTRIBUTES = re.compile(r"size|stride|storage_offset|floor|ceil|trunc|sqrt|_?sym_[a-z]+")
_SIZE_SYNTAX = (
    ast.Expression, ast.Call, ast.keyword, ast.Subscript, ast.Compare, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.IfExp,
    ast.Tuple, ast.Load, ast.operator, ast.unaryop, ast.cmpop, ast.boolop,
)  # fmt: skip
_CONTAINERS = (None, "builtins.tuple", "builtins.list", "builtins.dict", "collections.OrderedDict")
# `__torch__.torchvision.ops.misc` and `__torch__.normopt.ops.padding` name Python modules, not operators.
_FOREIGN_OPERATOR = r"(?<!__torch__\.torchvision\.)(?<!__torch__\.normopt\.)\bops\.(?!prim\.|aten\.|torchvision\.)\w+"
_QUOTING = re.compile(r"['\"\\\n\r()]")


def refuse(path: Path, content: str) -> CheckFailed:
    return CheckFailed(f"{path.name} was not opened: it holds {content[:120]}, which could run code. Convert it again.")


def _entries(archive: zipfile.ZipFile, path: Path) -> dict[str, str]:
    """Each entry by its name below the archive's root folder."""
    entries = {name.partition("/")[2]: name for name in archive.namelist()}
    if len({name.lower() for name in entries}) != len(archive.namelist()):
        raise refuse(path, "two entries of one name")
    return entries


def _is_size_arithmetic(text: str) -> bool:
    def allowed(node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return bool(_SIZE_NAMES.fullmatch(node.id))
        if isinstance(node, ast.Attribute):
            return bool(_SIZE_ATTRIBUTES.fullmatch(node.attr))
        if isinstance(node, ast.Constant):  # sympy evaluates a string that is passed to a function
            return bool(re.fullmatch(r"[\w.+-]*", str(node.value)))
        return isinstance(node, _SIZE_SYNTAX)

    try:
        return all(map(allowed, ast.walk(ast.parse(text, mode="eval"))))
    except SyntaxError:
        return False


def _unsafe(tree: Any, key: str = "") -> Iterator[str]:
    """The suspect values in one of a .pt2 file's JSON documents."""
    if isinstance(tree, dict):
        for name, child in tree.items():
            yield from _unsafe(name)
            if name in ("use_pickle", "custom_obj_values", "as_custom_obj") and child:
                yield "a pickled object"
            elif name == "type" and "children_spec" in tree:
                yield from () if child in _CONTAINERS else (f"the container {child}",)
            elif name != "metadata":
                yield from _unsafe(child, name)
    elif isinstance(tree, list):
        for child in tree:
            yield from _unsafe(child, key)
    elif isinstance(tree, str):
        if key in ("in_spec", "out_spec", "context"):
            yield from _unsafe(json.loads(tree))
        elif not _is_safe_text(tree, key):
            yield repr(tree)


def _is_safe_text(text: str, key: str) -> bool:
    if key in ("expr_str", "guards_code"):
        return _is_size_arithmetic(text)
    if key in ("target", "as_operator"):
        return bool(_OPERATORS.fullmatch(text))
    if key in ("name", "as_name", "forward_arg_names"):
        return not text or text.isidentifier()
    if key == "path_name":
        return bool(re.fullmatch(r"(weight|tensor)_\d+", text))
    return key == "as_string" or not _QUOTING.search(text)  # names end up in generated source; strings are escaped


def screen_pt2(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        for name, entry in _entries(archive, path).items():
            if name.startswith("extra/"):  # text that the loader only hands over
                continue
            if not _PT2_ENTRIES.fullmatch(name):
                raise refuse(path, f"the entry {name}")
            if name.endswith(".json") and (suspect := next(_unsafe(json.loads(archive.read(entry))), None)):
                raise refuse(path, suspect)
            if name.endswith(".pt") and (data := archive.read(entry)):
                try:
                    torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
                except Exception:
                    raise refuse(path, "a pickled object") from None


def screen_torchscript(path: Path) -> None:
    """TorchScript's interpreter runs no Python, but it has file operators and calls `__setstate__` on loading."""
    suspects = re.compile(r"__setstate__|(\bsave|from_file)\s*\(|PythonOp|" + _FOREIGN_OPERATOR)
    with zipfile.ZipFile(path) as archive:
        for name, entry in _entries(archive, path).items():
            if name.lower().endswith(".py") and (found := suspects.search(archive.read(entry).decode())):
                raise refuse(path, found[0].rstrip("( "))


def screen_stablehlo(path: Path) -> None:
    """normopt does not unpickle these arrays, but torch-xla's loader would."""
    for file in (*path.glob("data/*"), *path.glob("constants/*")):
        try:
            array = np.load(file, mmap_mode="r", allow_pickle=False)
        except ValueError:
            array = None
        if not isinstance(array, np.ndarray):
            raise refuse(path, f"{file.name}, a file that is not a plain array")

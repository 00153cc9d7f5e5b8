"""Find what could run code in a .pt2 or TorchScript file, before torch opens it.

torch's loaders trust their input: they unpickle, evaluate size expressions, and load compiled libraries. A model needs
none of that, so anything beyond plain tensors and standard operators is suspect. A name alone never is.
"""

import ast
import io
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_PT2_ENTRIES = re.compile(
    r"archive_format|archive_version|byteorder|\.data/(version|serialization_id)|models/model\.json"
    r"|data/(weights|constants)/(weight_\d+|tensor_\d+|model_\w+_config\.json)|data/sample_inputs/model\.pt"
)
_STANDARD = r"(aten|prims?|torchvision)(\.|::)(?!from_file|save|_print|PythonOp)\w+"
_MATH = r"floor|ceil|trunc|sqrt|pow|exp|log2?|a?(sin|cos|tan)h?"
_OPERATORS = re.compile(
    rf"torch\.ops\.{_STANDARD}\.\w+"
    r"|torch\.ops\.higher_order\.(cond|while_loop|map_impl|(associative_)?scan|flex_attention|invoke_subgraph"
    r"|auto_functionalized(_v2)?|wrap_with_set_grad_enabled|wrap_with_autocast)"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|[lr]shift|invert|xor|and_|or_|not_"
    r"|eq|ne|lt|le|gt|ge)"
    rf"|math\.({_MATH})|builtins\.(round|abs|min|max)|torch\._?sym_[a-z0-9]+"
)
_SIZE_NAMES = re.compile(
    r"[A-Z][A-Za-z]*|(OpaqueUnary|Bitwise)Fn_\w+|math|torch|min|max|abs|round|int|float|floor|ceiling"
    r"|oo|int_oo|true|false"
)
_SIZE_ATTRIBUTES = re.compile(rf"size|stride|storage_offset|is_integer|inf|{_MATH}|_?sym_[a-z0-9]+")
_SIZE_SYNTAX = (
    ast.Expression, ast.Call, ast.keyword, ast.Subscript, ast.Compare, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.IfExp,
    ast.Tuple, ast.Load, ast.operator, ast.unaryop, ast.cmpop, ast.boolop,
)  # fmt: skip
_QUOTING = re.compile(r"['\"\\\n\r]")
# torch runs the first as it loads, and might work out the second as a constant.
_ON_LOADING = re.compile(r"__setstate__|from_file")
# Each is an operator, or else a harmless name such as `self.ops`. Only the compiled graph can tell.
_DOUBTFUL = re.compile(r"\bsave\b|\b_print\b|PythonOp|\bops\b(?!\.(prim|aten|torchvision)\.)")


def _has_twins(archive: zipfile.ZipFile) -> bool:
    """torch and zipfile might then read different entries."""
    return len({name.partition("/")[2].lower() for name in archive.namelist()}) != len(archive.namelist())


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


def _unsafe(tree: Any, key: str = "", spec: str = "") -> Iterator[str]:
    """The suspect values in one of a .pt2 file's JSON documents. `spec` is the `in_spec` or `out_spec` around it."""
    if isinstance(tree, dict):
        for name, child in tree.items():
            yield from _unsafe(name, spec=spec)
            if name in ("use_pickle", "custom_obj_values", "as_custom_obj") and child:
                yield "a pickled object"
            elif name == "__enum__" or (name == "type" and child == "collections.defaultdict"):
                yield "a container that imports a module"
            elif name != "metadata":
                yield from _unsafe(child, name, spec)
    elif isinstance(tree, list):
        for child in tree:
            yield from _unsafe(child, key, spec)
    elif isinstance(tree, str):
        if key in ("in_spec", "out_spec"):
            yield from _unsafe(json.loads(tree), spec=key)
        elif key == "context" and tree.lstrip().startswith(("[", "{")):
            yield from _unsafe(json.loads(tree), spec=spec)
        elif not _is_safe_text(tree, key, spec):
            yield repr(tree)


def _is_safe_text(text: str, key: str, spec: str) -> bool:
    """Names end up in generated source: those of arguments as they are, and those of weights between quotes."""
    if key in ("expr_str", "guards_code"):
        return _is_size_arithmetic(text)
    if key in ("target", "as_operator"):
        return bool(_OPERATORS.fullmatch(text))
    if key in ("name", "as_name", "forward_arg_names"):
        return not text or text.isidentifier()
    if key == "path_name":
        return bool(re.fullmatch(r"(weight|tensor)_\d+", text))
    if key in ("as_string", "as_strings") or spec == "out_spec":  # these are escaped, or stay data
        return True
    return not _QUOTING.search(text) and not (spec == "in_spec" and "(" in text)


def suspects_in_pt2(path: Path) -> Iterator[str]:
    with zipfile.ZipFile(path) as archive:
        if _has_twins(archive):
            yield "two entries of one name"
        for entry in archive.namelist():
            if (name := entry.partition("/")[2]).startswith("extra/"):  # text that the loader only hands over
                continue
            if not _PT2_ENTRIES.fullmatch(name):
                yield f"the entry {name}"
            elif name.endswith(".json"):
                yield from _unsafe(json.loads(archive.read(entry)))
            elif name.endswith(".pt") and (data := archive.read(entry)):
                try:
                    torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
                except Exception:
                    yield "a pickled object"


def suspects_in_torchscript(path: Path) -> Iterator[str]:
    """TorchScript's interpreter runs no Python, but it has file operators and calls `__setstate__` on loading."""
    with zipfile.ZipFile(path) as archive:
        if _has_twins(archive):
            yield "two entries of one name"
            return
        code = "\n".join(archive.read(entry).decode() for entry in archive.namelist() if entry.lower().endswith(".py"))
    if found := _ON_LOADING.search(code):
        yield found[0]
    elif doubt := _DOUBTFUL.search(code):
        for module in torch.jit.load(path, map_location="cpu").modules():
            methods = [module._c._get_method(name) for name in module._c._method_names()]
            for method in (*methods, *module._c._get_forward_hooks(), *module._c._get_forward_pre_hooks()):
                for operator in _operators(method.inlined_graph):
                    if operator in ("prim::CallMethod", "prim::CallFunction"):
                        yield f"'{doubt[0]}' and a call that cannot be followed"
                    elif not re.fullmatch(_STANDARD, operator):
                        yield f"the operator {operator}"


def _operators(graph: Any) -> Iterator[str]:
    for node in graph.nodes():
        yield node.kind()
        for inner in (*node.blocks(), *(node.g(name) for name in node.attributeNames() if node.kindOf(name) == "g")):
            yield from _operators(inner)

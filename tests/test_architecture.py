import ast
import subprocess
import sys
from pathlib import Path

import normopt
from normopt.targets import TARGETS

# Imports point down this list, never up.
LAYERS = [
    "cli", "gate", "bench", "dynamo", "conversion", "targets", "bundle", "report", "precision", "passes", "guards",
    "replay", "formats", "compiler", "verification", "models", "graph", "layers", "ops", "kernels", "sample_models",
    "recipes", "host", "trees", "json_files", "toml_files", "errors", "moved",
]  # fmt: skip


def test_imports_point_down():
    root = Path(normopt.__file__).parent
    checked = 0
    for path in root.rglob("*.py"):
        layer = path.relative_to(root).parts[0].removesuffix(".py")
        if layer.startswith("__"):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "normopt":
                for alias in node.names:
                    imported = f"{node.module}.{alias.name}".split(".")[1]
                    assert LAYERS.index(imported) >= LAYERS.index(layer), f"{path.name} imports {node.module}"
                    checked += 1
    assert checked > 100


def test_help_does_not_import_torch():
    code = """if True:
        import sys, normopt.cli
        normopt.cli.app(["convert", "--help"], standalone_mode=False)
        print("torch" in sys.modules)
    """
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--target" in output and output.strip().endswith("False")


def test_nothing_outside_targets_tests_a_targets_name():
    root = Path(normopt.__file__).parent
    for path in set(root.rglob("*.py")) - set(root.glob("targets/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare) and "target" in ast.unparse(node.left):
                assert not {getattr(part, "value", None) for part in ast.walk(node)} & set(TARGETS), path

"""Recipes: an ordered list of passes with options, and tolerances, in TOML."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from normopt.conversion.options import Options
from normopt.errors import InputError, choose, require_at_most
from normopt.passes import PASSES, Compile, Pass
from normopt.passes.retired import ABSORBED, RETIRED, Step, successor, upgraded
from normopt.targets import TARGETS
from normopt.toml_files import MOST_ITEMS, parse, read_text, typed, with_keys
from normopt.verification.compare import Tolerance

MOST_PASSES = 100


@dataclass(frozen=True)
class Recipe:
    name: str
    passes: tuple[Pass, ...]
    tolerance: Tolerance = dataclasses.field(default_factory=Tolerance)
    exclude: tuple[str, ...] = ()  # globs of module paths that no pass may touch
    description: str = ""

    @classmethod
    def from_table(cls, table: Mapping[str, Any], name: str, where: str) -> "Recipe":
        """`where` names the file in errors."""
        table = with_keys(table, ("name", "description", "passes", "tolerance", "exclude"), where)
        if "passes" not in table:
            raise InputError(f"{where}: the key 'passes' is missing. Add, for example, passes = [\"fold-bn\"].")
        entries = typed(table, "passes", list, [], where)
        require_at_most(len(entries), MOST_PASSES, "passes", where, "Name each pass once or twice.")
        passes = tuple(PASSES[kind](**given) for kind, given in upgraded([_read_pass(x, where) for x in entries]))
        limits = with_keys(typed(table, "tolerance", dict, {}, where), ("rtol", "atol"), f"{where}, [tolerance]")
        try:
            tolerance = Tolerance(**limits)
        except InputError as error:
            raise InputError(f"{where}, [tolerance]: {error}") from None
        exclude = tuple(typed(table, "exclude", list, [], where))
        require_at_most(len(exclude), MOST_ITEMS, "globs in 'exclude'", where, "Use wider ones, such as head.*")
        if not all(isinstance(glob, str) for glob in exclude):
            raise InputError(f"{where}: 'exclude' must be a list of globs, such as [\"head.*\"].")
        description = typed(table, "description", str, "", where)
        return cls(typed(table, "name", str, name, where), passes, tolerance, exclude, description)

    def to_table(self) -> dict[str, Any]:
        """With every option spelt out, so that a later default cannot change what a stored recipe means."""
        return {
            "name": self.name,
            "passes": list(map(table_of, self.passes)),
            "tolerance": {key: value for key, value in vars(self.tolerance).items() if value is not None},
            "exclude": list(self.exclude),
        }


def table_of(step: Pass) -> dict[str, Any]:
    return {"name": step.name, **dataclasses.asdict(step)}


def pass_name(name: str, where: str) -> str:
    """As it is spelt, also if it is a retired pass's."""
    return choose("pass", name, [*PASSES, *RETIRED], where)


def _read_pass(entry: Any, where: str) -> Step:
    entry = {"name": entry} if isinstance(entry, str) else entry
    names = [value for key, value in entry.items() if key.lower() == "name"] if isinstance(entry, dict) else []
    if not names or not isinstance(names[0], str):
        raise InputError(f"{where}: each entry of 'passes' must be a name, or a table with a 'name', not {entry!r}.")
    name = pass_name(names[0], where)
    defaults = RETIRED[name] if name in RETIRED else dataclasses.asdict(PASSES[name]())
    where = f"{where}, pass '{name}'"
    options = with_keys(entry, ("name", *defaults), where)
    return name, {key: typed(options, key, type(default), default, where) for key, default in defaults.items()}


def built_in() -> dict[str, str]:
    """The text of each built-in recipe, by name."""
    files = sorted(resources.files("normopt.recipes").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".toml"): file.read_text("utf-8") for file in files if file.name.endswith(".toml")}


def recipe_text(recipe: str | os.PathLike[str]) -> tuple[str, str]:
    """The name and text of a built-in recipe, or of a file as any editor saves it."""
    path, texts = Path(recipe).expanduser(), built_in()
    is_name = isinstance(recipe, str) and path.name == recipe and not path.suffix
    if is_name and (recipe in texts or not path.is_file()):
        name = choose("recipe", str(recipe), texts)
        return name, texts[name]
    return path.stem, read_text(path, "recipe", f"Built in: {', '.join(texts)}.")


def load_recipe(recipe: str | os.PathLike[str] | Recipe) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    name, text = recipe_text(recipe)
    return Recipe.from_table(parse(text, str(recipe), "`normopt recipes cpu` prints an example."), name, str(recipe))


def _require_possible_precision(options: Options) -> None:
    precision, taken = options.precision, options.make_target().precisions
    if precision and precision not in taken:
        others = " or ".join(f"--target {name}" for name, target in TARGETS.items() if precision in target.precisions)
        raise InputError(
            f"The {options.target} target takes --precision {' or '.join(taken)}. For {precision}, use {others}."
        )
    if options.narrows() and options.train:
        raise InputError(
            "--precision rounds the weights for inference, so it cannot go with --train. Pass one of them."
        )
    if options.calibration is not None and not options.narrows():
        raise InputError(f"The {options.target} target needs no --calibration. Pass the data as --inputs.")
    if precision == "int8" and options.calibration is None:
        raise InputError(
            "--precision int8 needs your own data, to set its ranges and to round the weights; noise is no substitute. "
            "Add --calibration with about 100 typical inputs (calibration= in Python), or use bf16 or fp16."
        )


def idle_skips(options: Options, recipe: Recipe) -> list[str]:
    """A notice if a skipped pass's work is still done, by `compile`."""
    parts = {*RETIRED, *ABSORBED} if any(step.name == Compile.name for step in recipe.passes) else ()
    names = ", ".join(name for given in options.skip if (name := pass_name(given, "--skip")) in parts)
    return (
        [f"Skipping {names} does not keep compile from doing that work. To turn it off, skip compile."] if names else []
    )


def recipe_for(options: Options) -> Recipe:
    """The recipe that is named, or else the target's, as the other options change it."""
    target, tolerance = options.make_target(), Tolerance(options.rtol, options.atol)
    _require_possible_precision(options)
    recipe = load_recipe(options.recipe or (target.training_recipe if options.train else target.recipe))
    skipped = {successor(pass_name(name, "--skip")) for name in options.skip}
    passes = tuple(step for step in recipe.passes if step.name not in skipped)
    if options.train and (unfit := [step.name for step in passes if not step.trainable]):
        fit = ", ".join(name for name, cls in PASSES.items() if cls.trainable)
        raise InputError(
            f"The recipe '{recipe.name}' only suits inference: {', '.join(unfit)} would change how the model "
            f"trains. Leave out --recipe, or use only these passes: {fit}."
        )
    tolerance = recipe.tolerance if tolerance.is_default else tolerance
    return dataclasses.replace(recipe, passes=passes, exclude=(*recipe.exclude, *options.exclude), tolerance=tolerance)

import dataclasses
from typing import Annotated

import typer
from rich.table import Table

from normopt.cli import flags
from normopt.cli.tables import print_table
from normopt.cli.terminal import terminal


def recipes(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A recipe to print, as a start for your own.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """List the built-in recipes and the passes, or print one recipe."""
    with terminal(as_json) as screen:
        with screen.working():
            from normopt.conversion.recipe import built_in, load_recipe, recipe_text
            from normopt.passes import PASSES
            from normopt.passes.retired import RETIRED

        if name is not None:
            screen.document(load_recipe(name).to_table())
            typer.echo(recipe_text(name)[1].encode(), nl=False, err=as_json)  # TOML is UTF-8 in any locale
            return
        listed = [load_recipe(recipe) for recipe in sorted(built_in())]
        passes = [
            {
                "name": cls.name,
                "description": (cls.__doc__ or "").splitlines()[0],
                "trainable": cls.trainable,
                "options": dataclasses.asdict(cls()),
            }
            for cls in PASSES.values()
        ]
        retired = [
            {"name": name, "description": "Retired: stands for compile.", "trainable": False, "options": options}
            for name, options in RETIRED.items()
        ]
        tables = [recipe.to_table() | {"description": recipe.description} for recipe in listed]
        screen.document({"recipes": tables, "passes": [*passes, *retired]})
        table = Table("recipe", "", box=None)
        for recipe in listed:
            table.add_row(recipe.name, recipe.description)
        table.add_row()
        table.add_row("pass", style="bold")
        for entry in passes:
            options = "".join(f" Option: {key} = {str(value).lower()}." for key, value in entry["options"].items())  # type: ignore[attr-defined]
            table.add_row(str(entry["name"]), f"{entry['description']}{options}")
        print_table(screen.out, table)

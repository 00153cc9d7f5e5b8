import pytest

from normopt import InputError
from normopt.conversion.recipe import Recipe, built_in, load_recipe

TEXT = """\
exclude = ["head"]
passes = ["fold-bn", { name = "native-norms", fuse_activation = false }]

[tolerance]
rtol = 1e-3
"""


def written(tmp_path, content):
    path = tmp_path / "mine.toml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("name", built_in())
def test_a_built_in_recipe_survives_being_stored(name):
    recipe = load_recipe(name)
    assert recipe.passes and recipe.description
    assert Recipe.from_table(recipe.to_table(), "", "").passes == recipe.passes


def test_a_users_recipe_sets_options_and_tolerances(tmp_path):
    recipe = load_recipe(written(tmp_path, TEXT))
    assert [step.name for step in recipe.passes] == ["fold-bn", "native-norms"]
    assert (recipe.passes[1].fuse_activation, recipe.tolerance.rtol, recipe.exclude) == (False, 1e-3, ("head",))


@pytest.mark.parametrize(
    "variant",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("fold-bn", "Fold_BN").replace("passes", "Passes").replace("name", "NAME").replace("rtol", "RTol"),
    ],
)
def test_the_way_a_file_is_saved_does_not_matter(tmp_path, variant):
    assert load_recipe(written(tmp_path, variant)) == load_recipe(written(tmp_path, TEXT))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("passes", "pases"), "'pases'. Did you mean 'passes'"),
        (TEXT.replace("fold-bn", "fold-nb"), "Did you mean 'fold-bn'"),
        (TEXT.replace("fuse_activation", "fuse_activations"), "pass 'native-norms'.*Did you mean 'fuse_activation'"),
        (TEXT.replace("false", '"no"'), "'fuse_activation' must be true or false"),
        (TEXT.replace("1e-3", "-1"), "rtol must be"),
        (TEXT.replace("1e-3", "nan"), "rtol must be"),
        (TEXT + "RTOL = 1", "given twice"),
        ("passes = [3]", "each entry"),
        ('passes = "fold-bn"', "must be a list"),
        ("", "'passes' is missing"),
        ("passes = [", "not valid TOML"),
        (b"# caf\xe9\npasses = []", "not UTF-8"),
    ],
)
def test_an_error_names_the_file_and_the_key(tmp_path, text, message):
    with pytest.raises(InputError, match=f"mine.toml.*{message}"):
        load_recipe(written(tmp_path, text))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('# mine\npasses =\u00a0["fold-bn"]\n', "with a no-break space"),
        ("passes = [\u201cfold-bn\u201d]\n", "with a left double quotation mark"),
        ('```toml\npasses = ["fold-bn"]\n```\n', "It reads '```toml' there."),
    ],
)
def test_a_pasted_recipe_is_told_what_came_with_it(cli, tmp_path, text, words):
    (tmp_path / "pasted.toml").write_text(text, "utf-8")
    assert words in cli("recipes pasted.toml", 2).stderr

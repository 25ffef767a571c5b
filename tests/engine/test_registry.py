import json
from pathlib import Path

import pytest
from helpers import MLP, compute_perplexity, run_cell, write_feature, write_file

from harness import FEATURE, MODEL, RECIPE, VIEW, HarnessError, Registry
from harness.plugins._activations.recording import READER

SIDE_EFFECT = "open('executed', 'w').close()\n"


def compute_feature_perplexity(name, *overrides):
    return compute_perplexity(f"model.features={name}", *overrides)


def test_user_feature_needs_no_other_edit(run_cli):
    write_feature("fan_out", "return np.log1p(contexts.types) / np.log(contexts.vocab_size)")
    write_feature("broken", "return (")
    assert compute_feature_perplexity("fan_out") == compute_feature_perplexity("branching")
    rows = {line.split()[0]: line for line in run_cli("features").stdout.splitlines()}
    assert "A test feature." in rows["fan_out"]
    assert "BROKEN" in rows["broken"]


def test_shadowing_file_is_used_and_reported(run_cli):
    expected = compute_feature_perplexity("h")
    write_feature("r", "return contexts.entropy", directory="extra")
    process = run_cli(
        "run", "small.toml", "--json", "--set=model.features=r", "--set=plugins.folders=extra"
    )
    [result] = json.loads(process.stdout)
    assert result["heldout"]["gate"]["ppl"] == expected
    assert result["shadowing_files"] == {"feature r": str(Path("extra/r.py").resolve())}
    assert "r.py replaces the shipped feature r" in process.stderr


def test_shadowing_file_with_a_syntax_error_is_not_skipped():
    write_feature("r", "return (")
    with pytest.raises(HarnessError, match=r"features.r\.py.*SyntaxError"):
        run_cell()


@pytest.mark.parametrize("directory", ["features", "plugins"])
def test_files_without_a_mark_are_never_imported(run_cli, directory):
    sources = {
        "script": "",
        "__init__": "",
        "comment": "import harness  # @feature and @harness.plugin('command')\n",
        "string": "from harness import feature, plugin\nHELP = '@feature @plugin(\"view\")'\n",
        "foreign": "from featurestore import feature\n@feature\ndef age(row): ...\n",
        "python2": "print '@feature'\n",
    }
    for name, source in sources.items():
        write_file(f"{directory}/{name}.py", SIDE_EFFECT + source)
    Path(directory, "dangling.py").symlink_to("absent.py")
    write_feature("mine", "return contexts.entropy")
    assert "mine" in run_cli("features").stdout
    run_cli("--help")
    assert "mine" in run_cli("ablate", "small.toml").stdout
    with pytest.raises(HarnessError, match=r"marks no feature|unknown feature"):
        run_cell("model.features=script")
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    "source",
    [
        "from harness import (\n    feature,\n)\n@feature\ndef f(c): return c.entropy",
        "import harness\n@harness.feature\ndef f(c): return c.entropy",
        "import harness as h\n@h.plugin(kind='feature')\ndef f(c): return c.entropy",
        "from harness import feature as mark\n@mark\ndef f(c): return c.entropy",
        "from harness import *\n# @plugin('view')\n@feature\ndef f(c): return c.entropy",
        "from harness import feature\nf = feature(lambda c: c.entropy)",
    ],
)
def test_every_spelling_of_a_mark_is_found(source):
    write_file("features/mine.py", source)
    assert compute_feature_perplexity("mine") == compute_feature_perplexity("h")


@pytest.mark.parametrize(
    "statement",
    ["from .other import compute as inner", "from harness.features.h import entropy as inner"],
)
def test_feature_can_import_another_feature(statement):
    write_feature("other", "return contexts.entropy")
    write_feature("mine", "return inner(contexts)", preamble=statement)
    assert compute_feature_perplexity("mine") == compute_feature_perplexity("h")


def test_helpers_with_one_name_in_two_directories_are_separate():
    for directory, statistic in (("features", "entropy"), ("extra", "kl_gain")):
        write_file(f"{directory}/_helper.py", f"NAME = '{statistic}'")
        body = "return getattr(contexts, NAME)"
        write_feature(statistic, body, directory, preamble="from ._helper import NAME")
    actual = compute_feature_perplexity("['entropy','kl_gain']", "plugins.folders=extra")
    assert actual == compute_feature_perplexity("['h','g']")


def test_user_helper_does_not_replace_a_shipped_one():
    expected = compute_perplexity(*MLP, "model.views=word")
    write_file("plugins/_layout.py", "MODULUS = 2")
    write_file(
        "plugins/parity_view.py",
        """
        from harness import plugin
        from ._layout import MODULUS
        compute = plugin("view")(lambda text: text.tokens % MODULUS)
        """,
    )
    assert compute_perplexity(*MLP, "model.views=['parity','word']") != expected
    assert compute_perplexity(*MLP, "model.views=word") == expected


def test_two_files_with_one_plugin_name_are_an_error():
    for name in ("mine", "mine_view"):
        source = "import harness\n@harness.plugin('view')\ndef view(text): return text.tokens"
        write_file(f"plugins/{name}.py", source)
    with pytest.raises(HarnessError, match=r"mine\.py and .*mine_view\.py both define view"):
        run_cell(*MLP, "model.views=mine")


@pytest.mark.parametrize(
    ("kind", "definition", "message"),
    [
        (FEATURE, "def f(contexts, other): ...", r"callable with \(contexts\)"),
        (FEATURE, "def f(c): ...\n@harness.feature\ndef g(c): ...", "exactly one feature"),
        (VIEW, "def f(): ...", r"callable with \(text\)"),
        (MODEL, "def f(components): ...", "subclass of Model"),
        (MODEL, "class F(harness.BackoffChain): ...", "must implement compute_weights"),
        (RECIPE, "class F: ...", "subclass of Experiment"),
        (READER, "class F:\n    def accepts_file(self, path): ...", "method open_files"),
    ],
)
def test_protocol_is_checked_on_load(kind, definition, message):
    source = f"import harness\n@harness.plugin('{kind.name}')\n{definition}\n"
    write_file("extra/mine.py", source)
    with pytest.raises(HarnessError, match=f"mine.py.*{message}"):
        Registry(["extra"]).load(kind, "mine")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise KeyError('oops')", "KeyError"),
        ("return contexts.mass[:-1]", "shape"),
        ("return None", "shape"),
        ("return {}", "no columns"),
        ("return np.log(contexts.entropy - 9)", "NaN"),
        ("return contexts.mass - contexts.mass.mean()", "batch is split"),
        ("return contexts.mass / contexts.mass.max()", "batch is split"),
        ("return {'r': contexts.mass}", "repeats"),
        ("return {'bias': contexts.mass}", "repeats"),
        ("contexts.mass[0] = 1", "read-only"),
        ("return (", "SyntaxError"),
    ],
)
def test_invalid_feature_is_reported_by_file(body, message):
    write_feature("mine", body)
    with pytest.raises(HarnessError, match=f"mine.py.*{message}"):
        run_cell("model.features=['r','mine']")


def test_one_column_of_a_group_can_be_selected():
    result = run_cell("model.features=suffix_stats.suffix_kl_gain")
    assert list(result["theta"]) == ["suffix_kl_gain", "bias"]

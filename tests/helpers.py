import json
import random
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import harness
from harness.plugins.model import LanguageModel
from harness.plugins.programs import fit_programs

ROOT = Path(__file__).resolve().parent.parent
STORED = ROOT / "tests" / "stored"
HARNESS_COMMAND = [sys.executable, str(ROOT / "harness.py")]
TIMEOUT_SECONDS = 120
FLOAT32_TOLERANCE = 1e-5  # BLAS rounds a network's output differently at the edge of a matrix

VIEW_NAMES = ["word", "previous_words", "column", "skips", "shapes", "punctuation", "openings"]
ALL_VIEWS = f"model.views={VIEW_NAMES}"
MLP = ["model.gate=mlp", "mlp={hidden=[8],epochs=2}"]
PRODUCT = [
    "model.gate=product",
    "product={hidden=[8],context=8,epochs=2,candidates=5,mixture_hidden=[8],mixture_epochs=1}",
]
TREE = ["model.gate=tree", "model.views=[]", "tree={hidden=[8],epochs=2,fit_trees=2}"]
TREE_VIEWS = "model.views=['word_classes.mm','content_words','triggers','phrases.recent','topic.3']"
GATES = {
    "linear": [],
    "kneser_ney": ["model.gate=kneser_ney"],
    "witten_bell": ["model.gate=witten_bell"],
    "mlp": [*MLP, ALL_VIEWS],
    "product": [*PRODUCT, ALL_VIEWS],
    "discount": ["model.gate=discount"],
    "tree": [*TREE, TREE_VIEWS, "tree.ensemble=3"],
    "adaptive tree": [
        *TREE,
        "model.views=['word','triggers.rare','topic.15','match']",
        "model.adaptive=true",
        "tree.ensemble=2",
    ],
    "adaptive mlp": [*MLP, ALL_VIEWS, "model.adaptive=true"],
    "adaptive product": [*PRODUCT, "model.views=word", "model.adaptive=true"],
}
TWO_FILES = "corpus={train='corpus.txt',heldout='heldout.txt'}"
FEATURE_GRID = "grid={'model.depth'=[1,2,3],'model.features'=[['r'],['r','mine']]}"
PROSE = "The cat sat on a mat and the dog ate café food, then ran home. Why? No one knows"

QUICK_GATES = ("linear", "discount", "adaptive product", "adaptive tree")  # product includes mlp
GATE_MARKS = {name: () if name in QUICK_GATES else pytest.mark.slow for name in GATES}

for_each_gate = pytest.mark.parametrize(
    "gate", [pytest.param(GATES[name], id=name, marks=GATE_MARKS[name]) for name in GATES]
)


def make_prose(length, seed=0):
    """Return text with enough structure for a model to learn from."""
    generator = random.Random(seed)
    words = PROSE.split()
    text = ""
    index = 0
    while len(text) < length:
        index = (index + generator.choice([1, 1, 1, 2, 7])) % len(words)
        [separator] = generator.choices([" ", "\n", "\n\n"], [20, 3, 1])
        text += words[index] + separator
    return text[:length]


def make_random_text(generator, symbol_count, max_length=60):
    """Return three documents over at most four of `symbol_count` ids."""
    vocabulary = harness.Vocabulary("ids", list(range(symbol_count)), is_open=True)
    used_count = min(symbol_count, generator.integers(1, 5))
    symbols = generator.choice(symbol_count, used_count, replace=False)
    lengths = generator.integers(4, max_length, size=3)
    return vocabulary.encode([generator.choice(symbols, length) for length in lengths])


def make_word_text(seed):
    vocabulary = harness.Vocabulary("word", sorted({"\n", *make_prose(900).split()}), is_open=True)
    return vocabulary.encode([make_prose(900, seed)])


def make_fold(text, block_length, fold_count, number):
    """Return a fold of every `fold_count`-th block, and the target positions in it."""
    starts = np.arange(number * block_length, len(text.tokens), fold_count * block_length)
    ranges = np.column_stack([starts, starts + block_length])
    positions = text.find_target_positions()
    return harness.Fold(ranges, ranges), positions[positions // block_length % fold_count == number]


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(text), encoding="utf-8")


def write_feature(name, body, directory="features", preamble=""):
    """Write a feature file whose function has the statements `body`."""
    lines = [
        '"""A test feature."""',
        "import numpy as np",
        "from harness import feature",
        textwrap.dedent(preamble),
        "@feature",
        "def compute(contexts):",
        textwrap.indent(textwrap.dedent(body), "    "),
    ]
    write_file(f"{directory}/{name}.py", "\n".join(lines) + "\n")


def run_cell(*overrides, **options):
    [result] = harness.run("small.toml", overrides, **options)
    return result


def compute_perplexity(*overrides):
    return run_cell(*overrides)["heldout"]["gate"]["ppl"]


def fit_model(*overrides):
    return LanguageModel.fit("small.toml", overrides)


@cache
def get_shared_model(*overrides):
    """Like `fit_model`, once in each process, for tests that change neither it nor its corpus."""
    return LanguageModel.fit(
        {"corpus": {"text": make_prose(6_000)}, "model": {"depth": 3}}, overrides
    )


def get_figures(results):
    """Return the fields that must be equal between two runs of one config."""
    keys = ("heldout", "valid", "theta", "profile")
    return [{key: result[key] for key in keys} for result in results]


def make_set_options(overrides):
    return [f"--set={override}" for override in overrides]


def copy_project(directory):
    """Copy the engine and its plugins, without caches, and return the command that runs them."""
    for name in ("features", "plugins"):
        shutil.copytree(ROOT / name, Path(directory, name), ignore=shutil.ignore_patterns("__py*"))
    shutil.copy(ROOT / "harness.py", directory)
    return [sys.executable, str(Path(directory, "harness.py").absolute())]


def copy_stored_files():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def start_cli(*arguments, **options):
    return subprocess.Popen(
        [*HARNESS_COMMAND, *arguments],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell may ignore it
        **options,
    )


def save_shard(path, tokens, values, **extra_arrays):
    """Write a shard from `tokens` [rows, context] and `values` [rows, context, features]."""
    flat_values = np.reshape(values, (np.size(tokens), -1))
    positions, features = np.nonzero(flat_values)
    arrays = {
        "tokens": tokens,
        "indptr": np.searchsorted(positions, np.arange(len(flat_values) + 1)),
        "feature": features,
        "value": flat_values[positions, features].astype(np.float32),
    }
    np.savez(path, **(arrays | extra_arrays))


def save_delphi_shard(path, tokens, is_firing):
    safetensors = pytest.importorskip("safetensors.numpy", reason='pip install ".[delphi]"')
    locations = np.ascontiguousarray(np.argwhere(is_firing), np.uint16)
    values = np.ones(len(locations), np.float16)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    safetensors.save_file({"tokens": tokens, "locations": locations, "activations": values}, path)


TOKEN_STRINGS = [
    *("a", " a", "A", " The", "'", '"""', "\n", "\\"),
    *("\ufffd", "\ufffd", "\udc80", "", "}; exit()", "<bos>"),
]
BOS = len(TOKEN_STRINGS) - 1
PROGRAM_METHODS = ["greedy", "published", "exact", "context"]


def write_activations(seed=0):
    """Write `programs.toml`, and return its tokens [100, 30] and firings [100, 30, 17].

    Features 0 to 12 follow one token, 13 a pair, 14 a window and 15 only noise. 16 is dead.
    """
    generator = np.random.default_rng(seed)
    tokens = generator.integers(BOS, size=(100, 30))
    tokens[generator.random(tokens.shape) < 0.03] = BOS
    previous = np.roll(tokens, 1, axis=1)
    earlier = np.roll(tokens, 2, axis=1)
    never = np.zeros(tokens.shape, bool)
    rules = [tokens == token for token in range(BOS)]
    rules.append((tokens == 3) & (previous > 2))
    rules.append((tokens < 3) & ((previous == 9) | (earlier == 9)))
    rules.append(never)
    noisy_rules = [rule ^ (generator.random(tokens.shape) < 0.01) for rule in rules]
    is_firing = np.stack([*noisy_rules, never], axis=-1)
    save_shard("all.npz", tokens, is_firing, width=is_firing.shape[-1])
    write_file("vocabulary.json", json.dumps(TOKEN_STRINGS))
    write_file("programs.toml", '[activations]\npath = "all.npz"\nvocabulary = "vocabulary.json"\n')
    return tokens, is_firing


def learn_programs(*overrides, **options):
    return fit_programs("programs.toml", overrides, **options)["programs"]


def spell_tokens(strings):
    id_counts = Counter(strings)
    return [text if id_counts[text] == 1 else f"{text}#{i}" for i, text in enumerate(strings)]

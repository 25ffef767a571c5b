"""Each key must group positions exactly as its definition does, written here over strings."""

import random
import re
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
from helpers import (
    MLP,
    ROOT,
    TWO_FILES,
    VIEW_NAMES,
    fit_model,
    make_prose,
    make_word_text,
    run_cell,
    write_file,
)

from harness import HarnessError, Registry, Vocabulary
from harness.plugins._network.views import ViewSet
from harness.plugins._tree.lexicon import build_lexicons
from harness.plugins.model import LanguageModel

DOCUMENTS = [make_prose(1_500), "A1 b2, THE Cat's\n\nthe cat 1999! " + make_prose(500, 1)]


def get_character_class(char):
    return "A" if char.isupper() else "a" if char.islower() else "0" if char.isdigit() else char


def get_word_shape(word):
    return "".join(dict.fromkeys(map(get_character_class, word)))


def get_from_end(items, rank):
    return items[-rank] if len(items) >= rank else None


def list_first_words(prefix, separator):
    """Return the first complete word of each section. A word belongs to where it was completed."""
    first_words = {}
    for match in re.finditer(r"\w+(?=\W)", prefix):
        first_words.setdefault(len(re.findall(separator, prefix[: match.end()])), match[0].lower())
    return list(first_words.values())


def compute_character_keys(prefix):
    last = prefix[-1]
    word_prefix = re.search(r"\w*\Z", prefix)[0].lower()
    words = [word.lower() for word in re.findall(r"\w+(?=\W)", prefix)]
    previous_word = get_from_end(words, 1)
    second_previous_word = get_from_end(words, 2)
    line_start = prefix.rfind("\n")
    column = len(prefix) - 1 - line_start
    marks = re.findall(r"[^\w ]", prefix)
    paragraph_words = list_first_words(prefix, r"(?<=\n)\n")
    ending = previous_word and previous_word[-2:]
    if len(words) == 1 and prefix.lower().startswith(ending) and len(ending) == 1:
        ending = ("at the start of the document", ending)
    current = (word_prefix, last)
    return {
        "word": current,
        "previous_words.one": (*current, previous_word),
        "previous_words.skip": (*current, second_previous_word),
        "previous_words.two": (*current, previous_word, second_previous_word),
        "previous_words.ending": (*current, ending),
        "column.last": (column, last),
        "column.word": (column // 4, *current),
        "skips.2_3": (get_from_end(prefix, 2), get_from_end(prefix, 3)),
        "skips.1_3_4": (last, get_from_end(prefix, 3), get_from_end(prefix, 4)),
        "shapes": tuple(name for name, _ in groupby(prefix, get_character_class))[-6:],
        "punctuation": (*current, *marks[-2:]),
        "openings.line": (*current, get_from_end(list_first_words(prefix, "\n"), 1)),
        "openings.paragraph": (*current, get_from_end(paragraph_words, 1)),
        "openings.paragraph_before": (*current, get_from_end(paragraph_words, 2)),
    }


def compute_word_keys(words):
    shapes = [get_word_shape(word) for word in words]
    normalized = [re.sub(r"\W", "", word.lower()) for word in words]
    marked_shapes = [get_word_shape(word) for word in words if not word[-1].isalnum()]
    column = len(words) + 1  # after the sentence start
    previous = ["<s>", *words]
    return {
        "word": shapes[-1],
        "previous_words.one": (shapes[-1], normalized[-1]),
        "previous_words.skip": (shapes[-1], get_from_end(normalized, 2)),
        "previous_words.two": (shapes[-1], *normalized[-2:]),
        "previous_words.ending": (shapes[-1], words[-1][-2:]),
        "column.last": (column, shapes[-1]),
        "column.word": (column // 4, shapes[-1]),
        "skips.2_3": (get_from_end(previous, 2), get_from_end(previous, 3)),
        "skips.1_3_4": (words[-1], get_from_end(previous, 3), get_from_end(previous, 4)),
        "shapes": tuple(shapes[-2:]),
        "punctuation": (shapes[-1], *marked_shapes[-2:]),
        "openings.line": (shapes[-1], normalized[0]),
        "openings.paragraph": (shapes[-1], normalized[0]),
        "openings.paragraph_before": shapes[-1],
    }


def assert_same_grouping(text, positions, expected_keys):
    streams = ViewSet(VIEW_NAMES, Registry(), {}).compute_streams(text)
    assert {stream.name for stream in streams} == expected_keys[0].keys()
    for stream, symbols in streams.items():
        expected = [keys[stream.name] for keys in expected_keys]
        actual = symbols[positions].tolist()
        pair_count = len(set(zip(expected, actual, strict=True)))
        assert len(set(expected)) == pair_count == len(set(actual)), stream.name


def test_character_views_match_their_definitions():
    text = Vocabulary("char", sorted(set("".join(DOCUMENTS))), is_open=True).encode(DOCUMENTS)
    prefixes = [item[:length] for item in DOCUMENTS for length in range(1, len(item) + 1)]
    expected_keys = [compute_character_keys(prefix) for prefix in prefixes]
    assert_same_grouping(text, text.find_target_positions(), expected_keys)


def test_word_views_match_their_definitions():
    symbols = sorted({"\n", *" ".join(DOCUMENTS).split()})
    text = Vocabulary("word", symbols, is_open=True).encode(DOCUMENTS)
    sentences = [line.split() for document in DOCUMENTS for line in document.split("\n")]
    prefixes = [words[:length] for words in sentences for length in range(1, len(words) + 1)]
    positions = text.find_target_positions()
    word_positions = positions[text.tokens[positions] != symbols.index("\n")]
    assert_same_grouping(text, word_positions, [compute_word_keys(words) for words in prefixes])


def test_previous_line_crosses_sentences_but_not_documents():
    vocabulary = Vocabulary("word", ["a", "b", "c", "\n"], is_open=True)

    def compute_last_keys(*documents):
        streams = ViewSet(["previous_line"], Registry(), {}).compute_streams(
            vocabulary.encode(documents)
        )
        return [symbols[-3] for symbols in streams.values()]

    first, last = compute_last_keys("a b\nc")
    assert compute_last_keys("a c\nc")[0] == first != compute_last_keys("b b\nc")[0]
    assert compute_last_keys("b b\nc")[1] == last != compute_last_keys("a c\nc")[1]
    assert compute_last_keys("a b", "c") == compute_last_keys("c")


def test_users_views_cannot_see_across_documents():
    source = "import numpy as np, harness\n@harness.plugin('view')\ndef view(text): return "
    write_file("plugins/mine.py", source + "np.cumsum(text.tokens)")
    vocabulary = Vocabulary("word", ["a", "b", "\n"], is_open=True)
    views = ViewSet(["mine"], Registry(), {})
    [joined] = views.compute_streams(vocabulary.encode(["b b", "a\nb"])).values()
    [alone] = views.compute_streams(vocabulary.encode(["a\nb"])).values()
    assert joined[-len(alone) :].tolist() == alone.tolist()


@pytest.mark.parametrize("gate", ["mlp", pytest.param("product", marks=pytest.mark.slow)])
def test_real_values_are_inputs_of_the_network(gate):
    """Every second token repeats the previous one, and only the column's parity says which do."""
    source = """
        from harness import plugin
        from harness.plugins.layout import get_layout

        @plugin("view")
        def view(text):
            return get_layout(text).count_since(get_layout(text).is_newline) % 2.0
    """
    write_file("plugins/mine.py", source)
    generator = random.Random(0)
    lines = ["".join(2 * generator.choice("abcdefgh") for _ in range(20)) for _ in range(1_010)]
    write_file("corpus.txt", "\n".join(lines[10:]))
    text = "\n".join(lines[:10])
    write_file("heldout.txt", text)
    overrides = [f"model.gate={gate}", TWO_FILES, "model.depth=1"]
    fit_model(*overrides, "model.views=mine").save("model.bin")
    with_view = LanguageModel.load("model.bin").log_probs(text).mean()
    assert with_view > fit_model(*overrides).log_probs(text).mean() + 0.1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("np.roll(text.tokens, -1)", "looks ahead"),
        ("text.tokens[1:]", "one for each token"),
        ("np.roll(text.tokens, -1) / 2", "looks ahead"),
        ("text.tokens / 0.0", "NaN or infinite"),
        ("text.tokens, text.tokens / 2", "a key must be .* integers"),
        ("1 / 0", "ZeroDivision"),
    ],
)
def test_invalid_view_is_reported_by_file(expression, message):
    source = "import numpy as np, harness\n@harness.plugin('view')\ndef view(text): return "
    write_file("plugins/mine.py", source + expression)
    with pytest.raises(HarnessError, match=f"mine.py.*{message}"):
        run_cell(*MLP, "model.views=mine")


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("plugins/views/*.py")), ids=lambda path: path.stem
)
def test_copy_of_a_shipped_view_works_unchanged(path):
    write_file("plugins/copied.py", path.read_text("utf-8"))
    text = make_word_text(0)
    text = replace(text, lexicon=build_lexicons(text, clusters=False)[0])
    original, copied = (ViewSet([name], Registry(), {}) for name in (path.stem, "copied"))
    expected = list(original.compute_streams(text).values())
    np.testing.assert_equal(list(copied.compute_streams(text).values()), expected)
    assert "._" not in path.read_text("utf-8")


@pytest.mark.parametrize("unit", ["char", "word"])
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("plugins/views/*.py")), ids=lambda path: path.stem
)
def test_needed_suffix_gives_the_same_streams_for_any_continuation(path, unit):
    generator = random.Random(0)
    lines = [
        make_prose(generator.choice([9, 40, 700]), seed).replace("\n", " ") for seed in range(40)
    ]
    lines = [
        generator.choice(["", "", "", "\n", "... !\n"]) + line for line in ["x " * 150, *lines]
    ]
    prose = "\n".join(lines)
    symbols = sorted({"\n", *(prose if unit == "char" else prose.split())})
    text = Vocabulary(unit, symbols, is_open=True).encode([prose])
    text = replace(text, lexicon=build_lexicons(text)[0])
    views = ViewSet([path.stem], Registry(), {})
    expected = views.compute_streams(text)
    starts = []
    for length in range(150, len(text.tokens), len(text.tokens) // 12):
        starts.append(length + 2 - views.count_needed_tokens(text.take_prefix(length)))
        later = slice(length - 1 - len(text.tokens), None)
        for stream_id, stream in views.compute_streams(text.take_suffix(starts[-1])).items():
            np.testing.assert_equal(stream[later], expected[stream_id][later])
    assert (max(starts) > 1) == (path.stem != "match")

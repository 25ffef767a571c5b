"""The word so far, with the words before it."""

from harness import Array, Text, plugin
from harness.plugins.layout import get_layout


@plugin("view")
def compute_previous_word_keys(text: Text) -> dict[str, tuple[Array, ...]]:
    layout = get_layout(text)
    current_word = (layout.word_prefix, layout.last_symbol)
    previous_word = layout.find_previous_word()
    second_previous_word = layout.find_previous_word(rank=2)
    return {
        "one": (*current_word, previous_word),
        "skip": (*current_word, second_previous_word),
        "two": (*current_word, previous_word, second_previous_word),
        "ending": (*current_word, layout.find_previous_ending()),
    }

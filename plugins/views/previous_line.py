"""The word so far, with the first or the last word of the previous line or sentence."""

from harness import Array, Text, plugin
from harness.plugins.layout import get_layout


@plugin("view")
def compute_previous_line_keys(text: Text) -> dict[str, tuple[Array, ...]]:
    layout = get_layout(text)
    current_word = (layout.word_prefix, layout.last_symbol)
    first_word = layout.find_first_word(layout.is_newline)
    return {
        "first": (*current_word, layout.find_in_document(first_word, layout.is_newline)),
        "last": (
            *current_word,
            layout.find_in_document(layout.find_previous_word(), layout.is_newline),
        ),
    }

"""The document's latest content words, which are the rare ones, and its latest other words."""

from harness import Array, Text, plugin
from harness.plugins.layout import get_layout

MAX_CONTENT_FREQUENCY = 1 / 1_500
CLASS_LEVEL = 7


@plugin("view")
def compute_content_keys(
    text: Text, *, max_frequency: float = MAX_CONTENT_FREQUENCY
) -> dict[str, tuple[Array, ...]]:
    layout = get_layout(text)
    tokens = text.tokens
    is_content = layout.is_target & (text.lexicon.frequencies[tokens] < max_frequency)
    is_function = layout.is_target & ~is_content
    content = [layout.find_in_document(tokens, is_content, rank) for rank in (1, 2)]
    function = [layout.find_in_document(tokens, is_function, rank) for rank in (1, 2, 3)]
    last_class = text.lexicon.get_classes(CLASS_LEVEL)[tokens]
    return {
        "last": (content[0],),
        "second": (content[1],),
        "last_with_word": (content[0], tokens),
        "second_with_class": (content[1], last_class),
        "function_words": (*function, is_content),
    }

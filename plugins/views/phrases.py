"""What tends to come soon after the document's latest pairs of tokens, and its function words."""

import numpy as np

from harness import Pool, Text, plugin
from harness.plugins.layout import get_layout

MAX_CONTENT_FREQUENCY = 1 / 500
MIN_FUNCTION_FREQUENCY = 1 / 1_500


@plugin("view")
def pool_recent_pairs(text: Text) -> dict[str, Pool]:
    layout = get_layout(text)
    frequencies = text.lexicon.frequencies
    last, previous = layout.list_recent_tokens(2)
    pairs = last.astype(np.int64) * len(frequencies) + previous
    is_content = np.maximum(frequencies[last], frequencies[previous]) < MAX_CONTENT_FREQUENCY
    is_function = frequencies[text.tokens] >= MIN_FUNCTION_FREQUENCY
    return {
        "recent": Pool(pairs, layout.is_target, span=4, sizes=(3, 6)),
        "content": Pool(pairs, layout.is_target & is_content, span=30, sizes=(4, 20)),
        "function_words": Pool(text.tokens, is_function, span=6, sizes=(3, 6)),
    }

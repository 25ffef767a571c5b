"""What tends to come soon after each of the document's latest words."""

from harness import Pool, Text, plugin

from .._lexicon.lexicon import get_lexicon
from .content_words import MAX_CONTENT_FREQUENCY, find_content_words

MAX_RARE_FREQUENCY = 1 / 7_000
CLASS_LEVEL = 10


@plugin("view")
def pool_recent_words(
    text: Text,
    *,
    max_content_frequency: float = MAX_CONTENT_FREQUENCY,
    max_rare_frequency: float = MAX_RARE_FREQUENCY,
) -> dict[str, Pool]:
    """The rarer the members, the further they reach: rare words indicate the topic."""
    tokens = text.tokens
    classes = get_lexicon(text, "triggers").get_classes(CLASS_LEVEL)[tokens]
    is_content = find_content_words(text, "triggers", max_content_frequency)
    is_rare = find_content_words(text, "triggers", max_rare_frequency)
    return {
        "recent": Pool(tokens, text.is_target(tokens), span=3, sizes=(2, 4)),
        "classes": Pool(classes, is_content, span=6, sizes=(2, 6)),
        "content": Pool(tokens, is_content, span=12, sizes=(3, 12)),
        "rare": Pool(tokens, is_rare, span=40, sizes=(5, 16, 60)),
    }

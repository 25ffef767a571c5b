"""What tends to come soon after each of the document's latest words."""

from harness import Pool, Text, plugin

MAX_CONTENT_FREQUENCY = 1 / 1_500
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
    classes = text.lexicon.get_classes(CLASS_LEVEL)[tokens]
    is_target = text.is_target(tokens)
    frequencies = text.lexicon.frequencies[tokens]
    is_content = is_target & (frequencies < max_content_frequency)
    is_rare = is_target & (frequencies < max_rare_frequency)
    return {
        "recent": Pool(tokens, is_target, span=3, sizes=(2, 4)),
        "classes": Pool(classes, is_content, span=6, sizes=(2, 6)),
        "content": Pool(tokens, is_content, span=12, sizes=(3, 12)),
        "rare": Pool(tokens, is_rare, span=40, sizes=(5, 16, 60)),
    }

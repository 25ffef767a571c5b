"""The report section that shows the classes of the tree gate."""

import numpy as np

from harness import Vocabulary

from .._tree.lexicon import Lexicon
from .page import Page

CLASS_LEVEL = 7
TOKENS_PER_CLASS = 12


def add_word_classes(page: Page, lexicon: Lexicon, vocabulary: Vocabulary, caption: str) -> None:
    nodes = lexicon.nodes
    starts = lexicon.list_class_starts(CLASS_LEVEL)
    rows = []
    for start, stop in zip(starts, [*starts[1:], vocabulary.size], strict=True):
        tokens = lexicon.leaf_tokens[start:stop]
        is_ancestor = (nodes.starts <= start) & (stop <= nodes.stops) & (nodes.levels < CLASS_LEVEL)
        path = "".join(np.where(start < nodes.splits[is_ancestor], "L", "R"))
        examples = lexicon.list_frequent_tokens(start, stop, TOKENS_PER_CLASS)
        spellings = " ".join(repr(vocabulary.spell(token)) for token in examples)
        rows.append([path, len(tokens), lexicon.frequencies[tokens].sum(), spellings])
    explanation = f"The subtrees at level {CLASS_LEVEL}, clustered by their tokens' neighbours."
    page.add_section("Learned classes", caption + explanation)
    page.add_table("classes", ["path", "tokens", "share of the text", "most frequent"], rows)

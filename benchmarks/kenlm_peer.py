"""The KenLM commands that do the same job as a config."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from harness import RunComponents, Text, load_cells, read_corpus

from .timing import Command


def _write_tokens(text: Text, path: str) -> None:
    """Write the same tokens with one sentence per line, each spelled as its id."""
    vocabulary = text.vocabulary
    spellings = [f"{token} " for token in range(vocabulary.size)]
    spellings += ["", "\n"]  # the sentence start, and BOUNDARY
    if vocabulary.unit == "word":
        spellings[vocabulary.ids["\n"]] = ""
    Path(path).write_text("".join(np.array(spellings, object)[text.tokens[1:]]))


def prepare_kenlm(config: str | Path, overrides: Sequence[str] = (), query: bool = True) -> Command:
    """Return `lmplz` on the text that `config` counts, then `query` on its held-out text."""
    components = RunComponents(load_cells(config, overrides)[0].config)
    corpus = read_corpus(components.config["corpus"], components.config["split"])
    _write_tokens(components.recipe(corpus, components.depth).select_counted_text(), "kenlm.train")
    order = components.depth + 1
    script = f"lmplz -o {order} -S 1G -T . --discount_fallback <kenlm.train >kenlm.arpa"
    if query:
        _write_tokens(corpus.heldout, "kenlm.heldout")
        script += " && query -v summary kenlm.arpa <kenlm.heldout"
    return ["sh", "-c", script]

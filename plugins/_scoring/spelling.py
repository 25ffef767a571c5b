"""The cost of spelling out an unknown word: a character Kneser-Ney model of a list of words."""

from collections.abc import Sequence

import numpy as np

from harness import BOUNDARY, Array, IndexedCorpus, Text, Vocabulary, get_code_points

from .._inference.all_contexts import count_all_contexts
from .._inference.automaton import compute_token_log_probs, convert_to_automaton
from .._kneser_ney import compute_kneser_ney_weights, estimate_discounts
from .._reading.words import IS_SPACE, hash_sentences

DEPTH = 4
MAX_WORDS = 20_000
LOSS_PER_BYTE = 8 * np.log(2)  # of a character that has no better model

# No word has whitespace, so it can stand for what separates them.
WORD_END = "\n"
BOUNDARY_CHARACTER = "\t"
START_CHARACTER = " "


def sample_words(words: list[str]) -> list[str]:
    """Return at most MAX_WORDS of `words`, by a choice that does not depend on their order."""
    if len(words) <= MAX_WORDS:
        return words
    keys, _ = hash_sentences(get_code_points(" ".join(words) + "\n"), IS_SPACE, True)
    word_keys = keys[2:-2]  # without the markers
    return [words[index] for index in np.argpartition(word_keys, MAX_WORDS)[:MAX_WORDS].tolist()]


def _join_words(words: Sequence[str]) -> str:
    separator = WORD_END + BOUNDARY_CHARACTER + START_CHARACTER
    return START_CHARACTER + separator.join(words) + WORD_END


class SpellingModel:
    def __init__(self, words: Sequence[str]) -> None:
        joined_words = _join_words(words)
        code_points = np.flatnonzero(np.bincount(get_code_points(joined_words)))
        characters = set(map(chr, code_points.tolist())) - {BOUNDARY_CHARACTER, START_CHARACTER}
        self._vocabulary = Vocabulary("char", sorted(characters), is_open=True)
        counts = IndexedCorpus.build(self._encode_words(joined_words), DEPTH)
        contexts = count_all_contexts(counts, DEPTH)
        weights = compute_kneser_ney_weights(contexts.table, estimate_discounts(counts, DEPTH))
        self._automaton = convert_to_automaton(contexts, weights)

    def _encode_words(self, joined_words: str) -> Text:
        """Lay each word out as a sentence of characters."""
        text = self._vocabulary.encode([joined_words])
        tokens = text.tokens[1:-1]
        code_points = get_code_points(joined_words)
        tokens[code_points == ord(BOUNDARY_CHARACTER)] = BOUNDARY
        tokens[code_points == ord(START_CHARACTER)] = self._vocabulary.sentence_start_id
        return text

    def compute_losses(self, words: Sequence[str]) -> Array:
        """Return [len(words)]: the negative log-probability of each word's characters and end."""
        joined_words = _join_words(words)
        text = self._encode_words(joined_words)
        losses = -compute_token_log_probs(self._automaton, text.tokens, DEPTH)
        for index in np.flatnonzero(text.tokens == self._vocabulary.unknown_id):
            character = joined_words[index - 1]
            losses[index] += LOSS_PER_BYTE * len(character.encode(errors="surrogatepass"))
        return np.add.reduceat(losses, np.flatnonzero(text.tokens[:-1] == BOUNDARY))

"""The text of token ids as it appears inside a sentence."""

import re
from collections import Counter
from typing import Any

REPLACEMENT_CHARACTER = "\ufffd"
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class TokenDecoder:
    """Decodes after another token, because some tokenizers drop a leading space at the start."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._anchor_ids = list(tokenizer.encode("a", add_special_tokens=False).ids)
        self._anchor_text = tokenizer.decode(self._anchor_ids, skip_special_tokens=False)

    def decode_ids(self, ids: list[int]) -> str:
        text = self._tokenizer.decode([*self._anchor_ids, *ids], skip_special_tokens=False)
        return text.removeprefix(self._anchor_text)

    def list_strings(self) -> list[str]:
        """Return each id's text. A byte token keeps its name if an ordinary token has its text."""
        id_by_name = self._tokenizer.get_vocab()
        id_lists = [[*self._anchor_ids, token] for token in range(max(id_by_name.values()) + 1)]
        texts = self._tokenizer.decode_batch(id_lists, skip_special_tokens=False)
        strings = [text.removeprefix(self._anchor_text) for text in texts]
        string_counts = Counter(strings)
        for name in filter(BYTE_TOKEN.fullmatch, id_by_name):
            string = strings[id_by_name[name]]
            if string_counts[string] > 1 and string != REPLACEMENT_CHARACTER:
                strings[id_by_name[name]] = name
        return strings

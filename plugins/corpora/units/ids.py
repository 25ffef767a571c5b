"""Token ids from elsewhere: a `.npy` array, an llm.c file, or raw little-endian integers."""

import io
import re
from typing import Self

import numpy as np

from harness import MAX_TOKEN_ID, Array, Config, Document, HarnessError, Unit, plugin

LLM_C_MAGICS = [number.to_bytes(4, "little") for number in (20240520, 20240801)]
LLM_C_HEADER_LENGTH = 1_024  # int32 values: the magic, a version, the token count, and zeros


def _parse_llm_c_file(data: bytes, name: str) -> Array:
    token_count = int.from_bytes(data[8:12], "little")
    for dtype in map(np.dtype, ("<u2", "<u4")):
        if len(data) == LLM_C_HEADER_LENGTH + token_count * dtype.itemsize:
            return np.frombuffer(data, dtype, offset=LLM_C_HEADER_LENGTH)
    raise HarnessError(f"{name} is truncated: its llm.c header announces {token_count:,} tokens")


@plugin("unit")
class TokenIdUnit(Unit):
    """A one-dimensional array is one document, and each row of a two-dimensional one is.

    Options:
        dtype: the integer type of files that are not `.npy`.
    """

    optional_keys = frozenset({"dtype", "min_count"})
    reads_text_files = False
    separator = " "

    @classmethod
    def from_config(cls, corpus_config: Config) -> Self:
        return cls({"dtype": corpus_config.get("dtype")})

    def _parse_array(self, data: bytes, name: str) -> Array:
        if data.startswith(np.lib.format.MAGIC_PREFIX):
            try:
                return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
            except Exception as error:  # NumPy's header parser raises many exception types
                raise HarnessError(f"{name} is not a valid .npy file: {error}") from error
        if data[:4] in LLM_C_MAGICS:
            return _parse_llm_c_file(data, name)
        if not self.options.get("dtype"):
            raise HarnessError(
                f"{name} is not a .npy file of token ids. For raw integers, set corpus.dtype: "
                'nanoGPT writes "uint16"'
            )
        dtype = np.dtype(self.options["dtype"]).newbyteorder("<")
        if len(data) % dtype.itemsize:
            raise HarnessError(f"{name} has {len(data):,} bytes, so it is not {dtype.name} ids")
        return np.frombuffer(data, dtype)

    def parse_file(self, data: bytes, name: str, encoding: str) -> list[Document]:
        ids = self._parse_array(data, name)
        if ids.ndim not in (1, 2) or ids.dtype.kind not in "iu":
            raise HarnessError(
                f"{name} must be 1-D or 2-D integer ids, not {ids.dtype} {ids.shape}"
            )
        if ids.min(initial=0) < 0 or int(ids.max(initial=0)) > MAX_TOKEN_ID:
            raise HarnessError(f"{name}: token ids must be from 0 to {MAX_TOKEN_ID:,}")
        return list(np.atleast_2d(ids))

    def convert_record(self, text: str) -> Document:
        raise HarnessError('corpus.unit = "ids" cannot read text: set corpus.tokenizer instead')

    def convert_string(self, text: str) -> Document:
        numbers = text.split()
        if not all(
            re.fullmatch("[0-9]{1,8}", item) and int(item) <= MAX_TOKEN_ID for item in numbers
        ):
            raise HarnessError(
                f"this model reads token ids from 0 to {MAX_TOKEN_ID:,}, and {text[:40]!r} is not "
                "a list of them"
            )
        return np.array(numbers, np.int32)

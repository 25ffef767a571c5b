import pytest
from helpers import fit_model, write_file

from harness.plugins.generate import generate
from harness.plugins.score import score_files

HEX_UNIT = """
    import numpy as np
    from harness import Unit, plugin

    @plugin("unit")
    class HexDigits(Unit):
        def parse_file(self, data, name, encoding):
            return [self.convert_record(data.decode())]

        def convert_record(self, text):
            return np.array([int(digit, 16) for digit in text], int)

        def spell_symbol(self, symbol):
            return f"{symbol:x}"
"""


def test_users_unit_decides_how_text_is_read_and_decoded(run_cli):
    write_file("plugins/hex.py", HEX_UNIT)
    write_file("corpus.txt", "0123456789abcdef" * 50)
    language_model = fit_model("corpus.unit=hex")
    assert language_model.decode(generate(language_model, "89", 3, temperature=0)) == "abc"
    write_file("text.txt", "cdef")
    [row] = score_files(language_model, ["text.txt"])
    assert row["log_prob"] == pytest.approx(language_model.score_text(list("cdef")))
    language_model.save("model.bin")
    options = ["--prompt=89", "--length=3", "--temperature=0"]
    assert run_cli("generate", "model.bin", *options).stdout == "89abc\n"

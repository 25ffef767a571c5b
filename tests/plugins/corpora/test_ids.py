import numpy as np
import pytest
from helpers import compute_perplexity, make_prose, run_cell

from harness import HarnessError

IDS = np.array([ord(char) * 100 for char in make_prose(6_000)], np.uint16)


def test_raw_integers_equal_the_npy_array():
    np.save("ids.npy", IDS)
    IDS.tofile("ids.bin")
    expected = compute_perplexity("corpus={path='ids.npy',unit='ids'}")
    assert compute_perplexity("corpus={path='ids.bin',dtype='uint16'}") == expected


def test_each_row_is_a_document():
    rows = IDS.reshape(6, -1)
    np.save("rows.npy", rows)
    for index, row in enumerate(rows):
        np.save(f"row{index}.npy", row)
    expected = compute_perplexity("corpus={path='row[0-9].npy',unit='ids'}")
    assert compute_perplexity("corpus={path='rows.npy',unit='ids'}") == expected


@pytest.mark.parametrize(
    ("key", "message"), [("unit='ids'", "set corpus.dtype"), ("dtype='uint32'", "not uint32")]
)
def test_raw_integers_need_the_right_dtype(key, message):
    IDS[:-1].tofile("ids.bin")
    with pytest.raises(HarnessError, match=message):
        run_cell(f"corpus={{path='ids.bin',{key}}}")

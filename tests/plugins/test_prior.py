import math
from pathlib import Path

import numpy as np
import pytest
from helpers import fit_model, write_file

from harness import HarnessError
from harness.plugins.prior import export_prior


def list_files(directory):
    return sorted(path.name for path in Path(directory).glob("[!.]*"))


@pytest.mark.parametrize("recipe", ["crossfit", "published"])
def test_train_rows_exclude_their_own_counts(recipe):
    write_file("corpus.txt", "".join(np.random.default_rng(0).choice(list("abcdefgh"), 5_000)))
    language_model = fit_model("model.gate=witten_bell", "model.depth=6", f"fit.recipe={recipe}")
    export_prior(language_model, "out")
    rows = np.load("out/train.npy", mmap_mode="r")
    tokens = np.load("out/train_tokens.npy")
    assert np.exp(rows).sum(axis=1) == pytest.approx(np.ones(4_750), abs=1e-5)
    assert -rows[np.arange(4_750), tokens].mean() > math.log(8)
    assert -language_model.log_probs(language_model.fitted.train).mean() < math.log(8) / 3


def test_export_without_heldout_text_removes_the_previous_heldout_files():
    export_prior(fit_model(), "out")
    language_model = fit_model("model.depth=1")
    Path("corpus.txt").unlink()
    export_prior(language_model, "out")
    assert list_files("out") == ["train.npy", "train_tokens.npy", "vocabulary.json"]


def test_failed_export_keeps_the_previous_one():
    language_model = fit_model("model.baselines=oracle")
    export_prior(language_model, "out")
    with pytest.raises(HarnessError, match="no distribution"):
        export_prior(language_model, "out", model="oracle")
    assert len(list_files("out")) == 5


def test_corpus_is_never_replaced():
    ids = np.arange(2_000) % 7
    Path("data").mkdir()
    np.save("data/train.npy", ids)
    language_model = fit_model("corpus={path='data',unit='ids'}")
    with pytest.raises(HarnessError, match=r"train\.npy is an input"):
        export_prior(language_model, "data", force=True)
    assert list_files("data") == ["train.npy"]
    assert np.array_equal(np.load("data/train.npy"), ids)

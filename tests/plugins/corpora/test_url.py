import hashlib

import pytest
from helpers import compute_perplexity, make_prose, run_cell

from harness import HarnessError


def test_corpus_is_downloaded_once_and_checked(monkeypatch, working_directory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(working_directory / "cache"))
    expected = compute_perplexity()
    source = working_directory / "corpus.txt"
    overrides = ["corpus.path=remote.txt", f"corpus.url={source.as_uri()}"]
    with pytest.raises(HarnessError, match="checksum"):
        run_cell(*overrides, f"corpus.sha256='{'0' * 64}'")
    overrides.append(f"corpus.sha256='{hashlib.sha256(source.read_bytes()).hexdigest()}'")
    assert compute_perplexity(*overrides) == expected
    source.unlink()
    assert compute_perplexity(*overrides) == expected


def test_each_part_has_its_own_url_and_checksum(monkeypatch, working_directory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(working_directory / "cache"))
    local_overrides = ["corpus={}"]
    remote_overrides = ["corpus={}"]
    for seed, part in enumerate(["train", "valid", "heldout"]):
        source = working_directory / f"{part}.txt"
        source.write_text(make_prose(2_000, seed), "utf-8")
        local_overrides.append(f"corpus.{part}={source}")
        remote_overrides += [
            f"corpus.{part}=remote/{part}.txt",
            f"corpus.{part}_url={source.as_uri()}",
            f"corpus.{part}_sha256='{hashlib.sha256(source.read_bytes()).hexdigest()}'",
        ]
    assert compute_perplexity(*remote_overrides) == compute_perplexity(*local_overrides)
    with pytest.raises(HarnessError, match=r"valid\.txt: its checksum.*corpus\.valid_sha256"):
        run_cell(*local_overrides, f"corpus.valid_sha256='{'0' * 64}'")

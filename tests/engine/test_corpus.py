import gzip
import json
import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from helpers import compute_perplexity, fit_model, get_figures, make_prose, run_cell, write_file

import harness
from harness import HarnessError
from harness.plugins.arpa import export_arpa
from harness.plugins.model import LanguageModel
from harness.plugins.prior import export_prior

TEXT = make_prose(6_000)
FILE_VARIANTS = {
    "bom": b"\xef\xbb\xbf" + TEXT.encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "decomposed": unicodedata.normalize("NFD", TEXT).encode(),
    "compressed 文 😀.gz": gzip.compress(TEXT.encode()),
}


@pytest.mark.parametrize("unit", ["char", "word"])
@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variants_give_the_same_result(name, unit):
    Path(name).write_bytes(FILE_VARIANTS[name])
    expected = compute_perplexity(f"corpus.unit={unit}")
    assert compute_perplexity(f"corpus.unit={unit}", f"corpus.path={name}") == expected


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
def test_other_encodings_must_be_named(encoding):
    Path("other.txt").write_text(TEXT, encoding)
    with pytest.raises(HarnessError, match=r"other\.txt.*`encoding` key"):
        run_cell("corpus.path=other.txt")
    actual = compute_perplexity("corpus.path=other.txt", f"corpus.encoding={encoding}")
    assert actual == compute_perplexity()


def test_units_agree_on_the_same_tokens():
    text = TEXT.replace("é", "e")
    write_file("corpus.txt", text)
    np.save("ids.npy", np.array([ord(char) * 1000 for char in text]))
    expected = compute_perplexity()
    assert compute_perplexity("corpus.unit=byte") == expected
    assert compute_perplexity("corpus={path='ids.npy',unit='ids'}") == expected


def test_directories_globs_and_lists_name_the_same_documents():
    paths = [f"my books/{number}.txt" for number in range(3)]
    for seed, path in enumerate(paths):
        write_file(path, make_prose(2_000, seed))
    write_file("my books/.hidden", "zzz")
    expected = compute_perplexity(f"corpus.path={json.dumps(paths)}")
    assert compute_perplexity("corpus.path=my books") == expected
    assert compute_perplexity("corpus.path=my books/*.txt") == expected


@pytest.mark.parametrize("directory", ["exp[1]", "exp*", "e?p1"])
@pytest.mark.parametrize("pattern", ["data/*.txt", "**/a.txt", "data/a.txt", "data"])
def test_config_directory_is_not_a_glob(directory, pattern):
    write_file("exp1/data/a.txt", make_prose(2_000))
    write_file(f"{directory}/c.toml", f'[corpus]\npath = "{pattern}"\n')
    with pytest.raises(HarnessError, match="no file found"):
        harness.run(f"{directory}/c.toml")
    write_file(f"{directory}/data/a.txt", make_prose(3_000))
    [result] = harness.run(f"{directory}/c.toml")
    assert list(result["checksums"]) == [str(Path(directory, "data/a.txt").absolute())]


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("{}", 300),
        ("{tail=0.5}", 3000),
        ("{ratio=0.1,chunks=4}", 600),
        ("{ranges=[[50,60],[5,9]]}", 14),
    ],
)
def test_split_sets_the_heldout_length(split, expected):
    assert run_cell(f"split={split}")["heldout"]["gate"]["positions"] == expected


def test_split_seed_changes_the_heldout_text():
    first = compute_perplexity("split={ratio=0.1,seed=1}")
    assert compute_perplexity("split={ratio=0.1,seed=2}") != first


@pytest.mark.parametrize("unit", ["char", "byte", "word"])
@pytest.mark.parametrize("make_copy", [shutil.copy, os.symlink])
def test_heldout_copies_of_train_documents_are_not_scored(unit, make_copy, caplog):
    write_file("heldout/new.txt", make_prose(500, 1))
    corpus = f"corpus={{train='corpus.txt',heldout='heldout',unit='{unit}'}}"
    expected = run_cell(corpus)
    make_copy(Path("corpus.txt").absolute(), "heldout/copy.txt")
    result = run_cell(corpus)
    assert get_figures([result]) == get_figures([expected])
    assert [Path(name).name for name in result["duplicate_files"]] == ["copy.txt"]
    assert "excluded 1 document" in caplog.text
    Path("heldout/new.txt").unlink()
    with pytest.raises(HarnessError, match=r"every heldout document is a copy.*copy\.txt"):
        run_cell(corpus)


@pytest.mark.parametrize(
    ("unit", "copy"),
    [("char", TEXT.replace("\n", "\r\n") + "\r\n"), ("word", TEXT.replace(" ", "  "))],
    ids=["newlines", "spaces"],
)
def test_resaved_copies_are_recognized(unit, copy):
    Path("copy.txt").write_bytes(copy.encode())
    with pytest.raises(HarnessError, match="every heldout document is a copy"):
        run_cell(f"corpus={{train='corpus.txt',heldout='copy.txt',unit='{unit}'}}")


def test_id_copies_are_recognized_across_dtypes():
    np.save("train.npy", np.arange(300, dtype=np.int64) % 7)
    np.save("copy.npy", np.arange(300, dtype=np.uint16) % 7)
    with pytest.raises(HarnessError, match="every heldout document is a copy"):
        run_cell("corpus={train='train.npy',heldout='copy.npy',unit='ids'}")


def test_split_does_not_hold_out_a_part_of_a_duplicated_document():
    write_file("books/a.txt", TEXT)
    write_file("books/b.txt", make_prose(1_000, 1))
    write_file("books/c.txt", TEXT)
    with pytest.raises(HarnessError, match=r"every heldout document is a copy.*c\.txt"):
        run_cell("corpus.path=books")
    result = run_cell("corpus.path=books", "split.ranges=[[6100,6200],[9000,9500]]")
    assert result["heldout"]["gate"]["positions"] == 100
    assert [Path(name).name for name in result["heldout_files"]] == ["b.txt"]


@pytest.mark.parametrize("pattern", ["books", "books/**/*"])
@pytest.mark.parametrize("out", ["books/runs/one", "books"])
def test_outputs_are_never_read_as_corpus(pattern, out):
    write_file("books/a.txt", TEXT)
    overrides = [f"corpus.path={pattern}", "corpus.unit=byte"]
    expected = run_cell(*overrides, out=out)
    language_model = LanguageModel.load(out)
    language_model.save("books/model.bin")
    export_arpa(language_model, "books/model.arpa")
    export_prior(language_model, "books/prior")
    write_file("books/__pycache__/mine.pyc", "bytecode")
    result = run_cell(*overrides)
    assert result["checksums"] == expected["checksums"]


def test_users_files_with_output_names_are_read():
    write_file("books/results.json", TEXT)
    write_file("books/history/1066.json", make_prose(1_000, 1))
    export_arpa(fit_model(), "books/notes.txt")
    write_file("books/notes.txt", make_prose(1_000, 2))
    assert len(run_cell("corpus.path=books", "corpus.format=text")["checksums"]) == 3


def test_run_prints_the_file_count_and_the_heldout_files(run_cli):
    for seed in range(3):
        write_file(f"books/{seed}.txt", make_prose(2_000, seed))
    messages = run_cli("run", "small.toml", "--set", "corpus.path=books").stderr
    assert f"read 3 files; held-out text is from {Path('books/2.txt').absolute()}\n" in messages


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("corpus.path=missing.txt", "missing.txt"),
        ("corpus.path=empty.txt", "empty.txt: the corpus is empty"),
        ("corpus.path=short.txt", "short.txt: the corpus is too short"),
        ("corpus.path=truncated.gz", "truncated.gz is truncated"),
        ("corpus.unit=ids", "corpus.txt is not a .npy"),
        ("corpus={path='floats.npy',unit='ids'}", "integer ids"),
        ("corpus.encoding=nonsense", "unknown encoding"),
        ("corpus.sha256=abc", "checksum"),
        ("corpus.builtin=python-docs", "needs one of"),
        ("corpus={train='*s.txt',heldout='corpus.txt'}", "in both"),
        ("split.ranges=[[0,20],[10,30]]", "overlap"),
        ("split.ranges=[[0,9999]]", "not inside"),
        ("split.ranges=[1,2]", "pairs"),
        ("split={tail=0.1,ratio=0.1}", "only one of"),
    ],
)
def test_invalid_corpus_raises_a_clear_error(override, message):
    write_file("empty.txt", "")
    write_file("short.txt", "abc")
    Path("truncated.gz").write_bytes(gzip.compress(TEXT.encode())[:-20])
    np.save("floats.npy", np.zeros(99))
    with pytest.raises(HarnessError, match=message):
        run_cell(override)


def test_directories_are_read_in_natural_order():
    names = ["part1.txt", "part2.txt", "part10.txt"]
    for seed, name in enumerate(names):
        write_file(f"books/{name}", make_prose(2_000, seed))
    assert [Path(path).name for path in run_cell("corpus.path=books")["checksums"]] == names


def make_archive(archive_format):
    return Path(shutil.make_archive("archive", archive_format, base_dir="corpus.txt")).read_bytes()


BINARY_FILES = {
    "a.zip": lambda: make_archive("zip"),
    "a.tar.gz": lambda: make_archive("gztar"),
    "zip_without_suffix": lambda: make_archive("zip"),
    "tar_without_suffix": lambda: make_archive("tar"),
    "gzip_without_suffix": lambda: gzip.compress(TEXT.encode()),
    "paper.PDF": lambda: b"%PDF-1.7\n" + TEXT.encode(),
}


@pytest.mark.parametrize("unit", ["char", "byte", "word"])
@pytest.mark.parametrize("name", BINARY_FILES)
def test_archives_are_refused_by_name(name, unit):
    write_file("books/text.txt", TEXT)
    Path("books", name).write_bytes(BINARY_FILES[name]())
    with pytest.raises(HarnessError, match=f"{name} is an archive") as error:
        run_cell("corpus.path=books", f"corpus.unit={unit}")
    assert "encoding" not in str(error.value).replace(os.getcwd(), "")


def test_other_binary_files_are_not_taken_for_an_encoding():
    Path("image.png").write_bytes(b"\x89PNG\r\n" + np.random.default_rng(0).bytes(5_000))
    with pytest.raises(HarnessError, match=r"image\.png is a binary file, not text$"):
        run_cell("corpus.path=image.png")


def test_standard_input_and_pipes_are_read(run_process):
    expected = run_cell()["heldout"]
    for path in ("-", "/dev/stdin"):
        process = run_process(
            "run", "small.toml", f"--set=corpus.path={path}", "--json", input=TEXT
        )
        assert json.loads(process.stdout)[0]["heldout"] == expected
    grid = "--set=grid={'corpus.unit'=['char','word']}"
    process = run_process("run", "small.toml", "--set=corpus.path=-", grid, input=TEXT, status=2)
    assert "would be read 2 times" in process.stderr


@pytest.mark.parametrize("unit", ["char", "word"])
def test_validation_text_is_scored_like_heldout_text(unit):
    write_file("valid.txt", make_prose(900, 1))
    write_file("heldout.txt", make_prose(700, 2))
    common = f"train='corpus.txt',unit='{unit}'"
    result = run_cell(f"corpus={{{common},valid='valid.txt',heldout='heldout.txt'}}")
    swapped = run_cell(f"corpus={{{common},valid='heldout.txt',heldout='valid.txt'}}")
    assert result["valid"] == swapped["heldout"]
    assert result["theta"] == swapped["theta"]


def test_validation_text_releases_all_of_train_for_fitting():
    write_file("valid.txt", make_prose(900, 1))
    [(_, config)] = harness.load_cells("small.toml", ["corpus.valid=valid.txt"])
    corpus = harness.read_corpus(config["corpus"], config["split"])
    training = harness.Experiment(corpus, 3).prepare_training(3, config["fit"])
    assert sum(map(len, training.fit)) == corpus.train.target_count
    assert sum(map(len, training.valid)) == 900


def test_validation_copies_of_train_are_refused():
    write_file("copy.txt", TEXT)
    write_file("heldout.txt", make_prose(700, 2))
    with pytest.raises(HarnessError, match="every valid document is a copy"):
        run_cell("corpus={train='corpus.txt',valid='copy.txt',heldout='heldout.txt'}")


def test_corpus_past_the_limit_is_refused_unread():
    with open("huge.txt", "wb") as file:
        file.truncate(3 * 10**9)
    with pytest.raises(HarnessError, match="3,000,000,000 bytes"):
        run_cell("corpus.path=huge.txt")

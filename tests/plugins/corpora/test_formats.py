import bz2
import csv
import gzip
import io
import json
import lzma
from compression import zstd
from pathlib import Path

import pytest
from helpers import compute_perplexity, fit_model, make_prose, run_cell, write_file

from harness import HarnessError
from harness.plugins.score import score_files

DOCUMENTS = [make_prose(600, seed) + '"quoted",\ttabbed' for seed in range(10)]
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".BZ2": bz2.compress}
COMPRESSORS |= {".xz": lzma.compress, ".Zst": zstd.compress}


def encode_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def encode_delimited(records, delimiter):
    output = io.StringIO()
    writer = csv.DictWriter(output, records[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(records)
    return output.getvalue().encode()


def encode_parquet(records):
    pyarrow = pytest.importorskip("pyarrow", reason='pip install ".[parquet]"')
    output = io.BytesIO()
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.Table.from_pylist(records), output)
    return output.getvalue()


ENCODERS = {
    "jsonl": encode_jsonl,
    "JSON": encode_jsonl,
    "csv": lambda records: encode_delimited(records, ","),
    "tsv": lambda records: encode_delimited(records, "\t"),
    "parquet": encode_parquet,
}


def write_records(suffix, field="text", compression=""):
    records = [{"id": index, field: text} for index, text in enumerate(DOCUMENTS)]
    name = f"records.{suffix}{compression}"
    Path(name).write_bytes(COMPRESSORS[compression](ENCODERS[suffix](records)))
    return name


def write_plain_files():
    for index, text in enumerate(DOCUMENTS):
        Path("plain").mkdir(exist_ok=True)
        Path(f"plain/{index}.txt").write_text(text, "utf-8")


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("suffix", ENCODERS)
def test_records_give_the_perplexity_of_plain_files(suffix, compression):
    write_plain_files()
    name = write_records(suffix, compression=compression)
    for unit in ("char",) if compression else ("char", "byte", "word"):
        expected = compute_perplexity("corpus.path=plain", f"corpus.unit={unit}")
        assert compute_perplexity(f"corpus.path={name}", f"corpus.unit={unit}") == expected


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_compressed_text_gives_the_perplexity_of_plain_text(compression):
    name = f"text.txt{compression}"
    Path(name).write_bytes(COMPRESSORS[compression](Path("corpus.txt").read_bytes()))
    expected = compute_perplexity("corpus.unit=byte")
    assert compute_perplexity("corpus.unit=byte", f"corpus.path={name}") == expected


@pytest.mark.parametrize("suffix", ENCODERS)
def test_missing_field_lists_those_present(suffix):
    expected = compute_perplexity(f"corpus.path={write_records(suffix)}")
    corpus = f"corpus.path={write_records(suffix, 'body')}"
    with pytest.raises(HarnessError, match=r"records.*no field 'text'.*'id', 'body'"):
        run_cell(corpus)
    assert compute_perplexity(corpus, "corpus.field=body") == expected


@pytest.mark.parametrize("delimiter", ",;\t")
def test_spreadsheet_variants_give_the_same_result(delimiter):
    expected = compute_perplexity(f"corpus.path={write_records('csv')}")
    records = [{"ID": index, "Text ": text} for index, text in enumerate(DOCUMENTS)]
    Path("saved.csv").write_bytes(b"\xef\xbb\xbf" + encode_delimited(records, delimiter) + b"\r\n")
    assert compute_perplexity("corpus.path=saved.csv") == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', r"a\.jsonl:3 is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n["b"]', r"a\.jsonl:2 is a list, not an object"),
        ("a.jsonl", b'{"text": "a"}\n{"text": 1}', r"a\.jsonl:2: field 'text' is of type int"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}', r"a\.jsonl:2 is not utf-8"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c,d\n', r"a\.csv:4 is not a valid row"),
        ("a.csv", b'id,text\n1,"a\n', r"a\.csv:2 is not a valid row"),
        ("a.csv", b"text,text\na,b\n", "several fields"),
        ("a.jsonl.xz", b"not compressed", r"a\.jsonl\.xz is truncated or corrupt"),
    ],
)
def test_broken_record_is_reported_by_file_and_line(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(HarnessError, match=message):
        run_cell(f"corpus.path={name}")


def test_truncated_parquet_is_reported():
    path = Path(write_records("parquet"))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(HarnessError, match=r"records\.parquet is truncated"):
        run_cell(f"corpus.path={path}")


@pytest.mark.parametrize("name", ["a.txt.zst", "a.jsonl.zst", "a.csv.zst"])
def test_decompression_stops_at_the_size_limit(name, monkeypatch):
    monkeypatch.setattr("harness.plugins._reading.documents.MAX_TOKENS", 10**6)
    Path(name).write_bytes(zstd.compress(b"a" * 10**7) + b"an invalid frame, never reached")
    with pytest.raises(HarnessError, match=f"{name} brings the corpus to"):
        run_cell(f"corpus.path={name}")


def test_score_reads_records_and_standard_input(run_cli):
    write_plain_files()
    language_model = fit_model()
    language_model.save("model.bin")
    expected = sum(row["log_prob"] for row in score_files(language_model, ["plain"]))
    records = Path(write_records("jsonl", "body")).read_text()
    arguments = ["score", "model.bin", "-", "--format=jsonl", "--field=body", "--json"]
    [row] = json.loads(run_cli(*arguments, input=records).stdout)
    assert row["log_prob"] == pytest.approx(expected)


def test_user_format_is_selected_by_suffix():
    write_file(
        "plugins/paragraphs.py",
        """
        from harness import plugin

        @plugin("format")
        def read_paragraphs(file):
            return enumerate(file.stream.read().decode().split("|"), 1)
        """,
    )
    write_plain_files()
    Path("all.paragraphs").write_text("|".join(DOCUMENTS), "utf-8")
    expected = compute_perplexity("corpus.path=plain")
    assert compute_perplexity("corpus.path=all.paragraphs") == expected

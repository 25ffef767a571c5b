"""Ordinary files give the right text, or an error that names the cause."""

import bz2
import csv
import datetime
import gzip
import json
import lzma
from compression import zstd
from pathlib import Path

import numpy as np
import pytest
from helpers import fit_model, get_shared_model, make_prose, run_cell

from harness import ByteUnit, CharacterUnit, HarnessError
from harness.plugins._reading.documents import DocumentReader
from harness.plugins.corpora.units.ids import TokenIdUnit
from harness.plugins.score import score_files

COMPRESSORS = {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstd}
PARTS = [make_prose(3_000, seed).encode() for seed in range(3)]
CHAT = [{"role": "user", "content": "Why?"}, {"role": "tool"}, {"role": "bot", "content": "No"}]


def read_texts(name, content=None, unit=None, **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    reader = DocumentReader(unit or CharacterUnit(), options)
    return list(reader.read_documents(Path(name)).values())


@pytest.fixture
def pyarrow():
    pytest.importorskip("pyarrow.parquet", reason='pip install ".[parquet]"')
    return pytest.importorskip("pyarrow")


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("damage", ["start", "middle", "truncated", "garbage"])
def test_damaged_later_stream_is_an_error(suffix, damage):
    first, second, third = map(COMPRESSORS[suffix].compress, PARTS)
    damaged_parts = {
        "start": b"?" + second[1:] + third,
        "middle": second[:12] + b"\xff" * 40 + second[52:] + third,
        "truncated": second[:-20],
        "garbage": b"this is not compressed",
    }
    with pytest.raises(HarnessError, match=f"a.txt.{suffix} is truncated or corrupt"):
        read_texts(f"a.txt.{suffix}", first + damaged_parts[damage])


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz"])
@pytest.mark.parametrize("padding_length", [0, 4, 200_000])
def test_padded_streams_are_all_read(suffix, padding_length):
    content = b"".join(COMPRESSORS[suffix].compress(part) + bytes(padding_length) for part in PARTS)
    assert read_texts(f"a.txt.{suffix}", content) == [b"".join(PARTS).decode()]


def write_plain_tsv(texts):
    return "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))


def test_plain_tsv_keeps_its_quotation_marks():
    texts = ["plain", '"Hello," he said.', '"Bye"', 'a 5" nail', '"open']
    assert read_texts("a.tsv", write_plain_tsv(texts)) == texts


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("text", ['"Hello," he said.', "two\nlines", "a\ttab"])
def test_quoted_tsv_is_unquoted(quoting, text):
    with open("a.tsv", "w", newline="") as file:
        rows = [["id", "text"], [1, "plain"], [2, text], [3, "last"]]
        csv.writer(file, delimiter="\t", quoting=quoting).writerows(rows)
    assert read_texts("a.tsv") == ["plain", text, "last"]


def test_ambiguous_tsv_names_the_setting_that_decides():
    texts = ['"one', "two", "three", 'four"', "five"]
    with pytest.raises(HarnessError, match=r"a.tsv:2: .*`format`.*plain_tsv.*quoted_tsv"):
        read_texts("a.tsv", write_plain_tsv(texts))
    assert read_texts("a.tsv", format="plain_tsv") == texts
    assert read_texts("a.tsv", format="quoted_tsv") == ["one\n1\ttwo\n2\tthree\n3\tfour", "five"]


@pytest.mark.parametrize(
    "content",
    [
        "sep=;\r\nid;text\r\n1;a, b\r\n;\r\n2;c\r\n",
        "\ufeffsep=|\nid|text\n1|a, b\n|\n2|c\n",
        'Export of 2024,\n,\nid,text\n1,"a, b"\n,\n2,c\n\n',
        "Survey, final\n\nid;Text\n1;a, b\n2;\n3;c\n",
        'text\n"a, b"\n\nc\n\n',
    ],
)
def test_csv_with_a_title_or_a_blank_row(content, caplog):
    caplog.set_level("INFO", "harness")
    assert read_texts("a.csv", content) == ["a, b", "", "c"]
    assert "a.csv: 1 record(s) have no text" in caplog.text


@pytest.mark.parametrize("content", ["id,kind\n1,text\n2,image\n", "kind\nimage\ntext\nsound\n"])
def test_data_row_is_not_taken_for_the_header(content):
    with pytest.raises(HarnessError, match=r"a.csv:1 has no field 'text'.*'kind'"):
        read_texts("a.csv", content)


def test_json_lines_without_the_suffix_are_not_read_as_text(run_cli):
    line = '{"id": 1, "text": "The cat"}\n'
    assert read_texts("a.jsonlines", line) == ["The cat"]
    with pytest.raises(HarnessError, match="looks like JSON Lines"):
        read_texts("a.txt", line)
    assert read_texts("a.txt", format="text") == [line]
    get_shared_model().save("model.bin")
    result = run_cli("score", "model.bin", "-", input=line, status=2)
    assert "--format" in result.stderr
    result = run_cli("score", "model.bin", "-", "--format=jsonl", "--json", input=line)
    assert json.loads(result.stdout)[0]["tokens"] == len("The cat")


@pytest.mark.parametrize(("magic", "dtype"), [(20240520, "<u2"), (20240801, "<u4")])
def test_llm_c_header_is_not_read_as_tokens(magic, dtype):
    header = np.zeros(256, "<i4")
    header[:3] = magic, 1, 3
    content = header.tobytes() + np.array([50_256, 7, 0], dtype).tobytes()
    [ids] = read_texts("a.bin", content, TokenIdUnit({"dtype": "uint16"}))
    assert ids.tolist() == [50_256, 7, 0]
    with pytest.raises(HarnessError, match=r"a\.bin is truncated"):
        read_texts("a.bin", content[:-1], TokenIdUnit())


@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_is_read_and_written_back(indent):
    records = [{"text": "The cat", "id": 1}, {"text": None}, {"text": "ran"}]
    assert read_texts("a.json", json.dumps(records, indent=indent)) == ["The cat", "", "ran"]
    [row] = score_files(get_shared_model(), ["a.json"], out="b.json")
    assert row["empty_records"] == 1
    scored_records = json.loads(Path("b.json").read_text())
    assert [item["token_count"] for item in scored_records] == [7, 0, 3]
    assert scored_records[0].items() > records[0].items()
    assert read_texts("a.json", json.dumps(["a", "b"], indent=indent)) == ["a", "b"]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_dotted_field_joins_the_strings_in_a_list(suffix, request):
    records = [{"messages": CHAT, "meta": {"title": "T"}}, {"messages": [], "meta": None}]
    name = f"a.{suffix}"
    if suffix == "parquet":
        pyarrow = request.getfixturevalue("pyarrow")
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), name)
    else:
        Path(name).write_text("\n".join(map(json.dumps, records)))
    assert read_texts(name, field="messages.content") == ["Why?\nNo", ""]
    assert read_texts(name, field="meta.title") == ["T", ""]
    for field in ("messages", "messages.contnet"):
        with pytest.raises(HarnessError, match=rf"no field '{field}'.*'messages\.content'"):
            read_texts(name, field=field)


@pytest.mark.parametrize("name", ["a.parquet", "a.parquet.gz", "a.parquet.gzip"])
def test_parquet_with_binary_text_and_inner_compression(name, pyarrow):
    table = pyarrow.table({"text": ["café".encode(), None]})
    pyarrow.parquet.write_table(table, name, compression="gzip")
    assert read_texts(name) == ["café", ""]


def test_int96_dates_survive_scoring(pyarrow):
    dates = [datetime.datetime(9999, 12, 31), datetime.datetime(2020, 1, 2, 3, 4, 5, 678)]
    table = pyarrow.table({"text": ["a", "b"], "date": dates})
    pyarrow.parquet.write_table(
        table, "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    score_files(get_shared_model(), ["a.parquet"], out="b.parquet")
    assert pyarrow.parquet.read_table("b.parquet")["date"].to_pylist() == dates


@pytest.mark.parametrize(
    ("name", "out"), [("a.jsonl", "b.parquet"), ("a.parquet", "b.jsonl.gz"), ("a.jsonl", "b.csv")]
)
def test_output_named_as_another_format_is_refused(name, out):
    Path(name).touch()
    with pytest.raises(HarnessError, match="change the suffix"):
        score_files(get_shared_model(), [name], out=out)
    assert not Path(out).exists()


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_empty_input_gives_a_valid_compressed_output(suffix):
    Path("a.jsonl").touch()
    score_files(get_shared_model(), ["a.jsonl"], out=f"b.jsonl.{suffix}")
    assert Path(f"b.jsonl.{suffix}").stat().st_size
    assert read_texts(f"b.jsonl.{suffix}") == []


def test_lone_surrogate_is_reported_by_line():
    content = '{"text": "a"}\n{"text": "b\\ud83d"}\n'
    with pytest.raises(HarnessError, match=r"a\.jsonl:2 has the lone surrogate '\\ud83d'"):
        read_texts("a.jsonl", content, ByteUnit())
    language_model = fit_model("corpus.unit=byte")
    with pytest.raises(HarnessError, match=r"a\.jsonl:2 has the lone surrogate"):
        score_files(language_model, ["a.jsonl"], out="b.jsonl")
    with pytest.raises(HarnessError, match="lone surrogate"):
        language_model.score_text("b\ud83d")


def test_null_records_do_not_change_a_run():
    lines = [json.dumps({"text": make_prose(500, seed)}) for seed in range(6)]
    Path("a.jsonl").write_text("\n".join(lines))
    Path("b.jsonl").write_text("\n".join(['{"text": null}', *lines]))
    assert run_cell("corpus.path=b.jsonl")["heldout"] == run_cell("corpus.path=a.jsonl")["heldout"]

import gzip
import json
import math
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import (
    GATES,
    TIMEOUT_SECONDS,
    fit_model,
    for_each_gate,
    get_shared_model,
    make_prose,
    start_cli,
    write_file,
)

from harness import HarnessError, format_table
from harness.plugins.score import score_files

for_each_unit = pytest.mark.parametrize("unit", ["char", "byte", "word"])


def write_records(path, texts):
    write_file(path, "".join(json.dumps({"text": text}) + "\n" for text in texts))


@for_each_unit
def test_token_rows_sum_to_the_file_row(unit):
    write_file("text.txt", "The cat\n\nsat on a café")
    language_model = get_shared_model(f"corpus.unit={unit}")
    [file_row] = score_files(language_model, ["text.txt"], skip=2)
    token_rows = score_files(language_model, ["text.txt"], "token", skip=2)
    log_prob = sum(row["log_prob"] for row in token_rows)
    assert [row["index"] for row in token_rows] == list(range(2, file_row["tokens"] + 2))
    assert file_row["log_prob"] == pytest.approx(log_prob)
    assert file_row["bits"] == pytest.approx(-log_prob / len(token_rows) / math.log(2))


@for_each_gate
@for_each_unit
def test_each_line_is_scored_alone(gate, unit):
    language_model = get_shared_model(*gate, f"corpus.unit={unit}")
    line = "No zebra sat on a dog"
    write_file("text.txt", "\n".join([line, line, "", "Why?", line, line]))
    rows = score_files(language_model, ["text.txt"], "line")
    assert [row["line"] for row in rows] == [1, 2, 3, 4, 5, 6]
    expected = pytest.approx(language_model.log_probs(line + "\n").sum(), abs=1e-5)
    assert [rows[index]["log_prob"] for index in (0, 1, 4, 5)] == [expected] * 4


@for_each_unit
@pytest.mark.parametrize("content", ["\n", "\nThe\n\n\n"])
def test_blank_line_is_an_empty_sentence(unit, content):
    language_model = get_shared_model(f"corpus.unit={unit}")
    write_file("text.txt", content)
    rows = score_files(language_model, ["text.txt"], "line")
    newline_id = language_model.vocabulary.ids[ord("\n") if unit == "byte" else "\n"]
    expected = math.log(language_model.next_distribution("")[newline_id])
    assert len(rows) == content.count("\n")
    for row in (rows[0], rows[-1]):
        assert (row["tokens"], row["log_prob"]) == (1, pytest.approx(expected))


@for_each_unit
def test_empty_file_has_a_row_without_tokens(unit, run_cli):
    get_shared_model(f"corpus.unit={unit}").save("model.bin")
    write_file("texts/a.txt", "")
    write_file("texts/b.txt", "The cat")
    empty_row, other_row = json.loads(run_cli("score", "model.bin", "texts", "--json").stdout)
    assert (empty_row["tokens"], empty_row["log_prob"], empty_row["ppl"]) == (0, 0, None)
    assert other_row["tokens"] > 0
    assert run_cli("score", "model.bin", "texts/a.txt", "--by=line").stdout == "file\n"


def list_log_probs(language_model, path, by):
    return [row["log_prob"] for row in score_files(language_model, [path], by, skip=1)]


@for_each_gate
@for_each_unit
def test_chunks_do_not_change_the_scores(gate, unit, monkeypatch):
    language_model = get_shared_model(*gate, f"corpus.unit={unit}")
    text = "\ufeff" * (unit != "byte") + make_prose(900, 1).replace("\n", "\r\n") + "e\u0301" * 99
    write_file("text.txt", text)
    write_records("text.jsonl", [make_prose(150, seed) for seed in range(6)])
    cases = [("text.txt", by) for by in ("file", "line", "token")]
    cases += [("text.jsonl", by) for by in ("file", "record", "line")]
    expected = [list_log_probs(language_model, *case) for case in cases]
    monkeypatch.setattr("harness.plugins._reading.streaming.CHUNK_LENGTH", 90)
    for case, log_probs in zip(cases, expected, strict=True):
        assert list_log_probs(language_model, *case) == pytest.approx(log_probs, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adaptive tree", "adaptive mlp"])
def test_dropped_history_does_not_change_adaptive_scores(name, monkeypatch):
    language_model = fit_model(*GATES[name], "model.views=word")
    text = make_prose(400_000, 1)
    write_file("text.txt", text)
    expected = language_model.log_probs(text).sum()
    monkeypatch.setattr("harness.plugins._reading.streaming.CHUNK_LENGTH", 140_000)
    [row] = score_files(language_model, ["text.txt"])
    assert row["log_prob"] == pytest.approx(expected, abs=0.01)


def test_rows_arrive_before_the_input_ends():
    fit_model().save("model.bin")
    process = start_cli("score", "model.bin", "-", "--by=line", stdin=subprocess.PIPE)
    line = make_prose(9_999).replace("\n", " ").encode() + b"\n"

    def write_lines():
        with suppress(BrokenPipeError):
            process.stdin.write(line * 250)

    threading.Thread(target=write_lines, daemon=True).start()
    timer = threading.Timer(TIMEOUT_SECONDS, process.kill)
    timer.start()
    header = process.stdout.readline()
    timer.cancel()
    process.kill()
    process.wait()
    assert header.split()[:3] == [b"file", b"line", b"tokens"]


@for_each_unit
def test_printed_token_rows_equal_those_of_the_api(unit, run_cli):
    language_model = get_shared_model(f"corpus.unit={unit}")
    language_model.save("model.bin")
    write_file('a"é.txt', "The café\n\nzebra")
    rows = score_files(language_model, ['a"é.txt'], "token")
    arguments = ["score", "model.bin", 'a"é.txt', "--by=token"]
    printed_rows = json.loads(run_cli(*arguments, "--json").stdout)
    assert printed_rows == [row | {"log_prob": pytest.approx(row["log_prob"])} for row in rows]
    table_rows = [(row | {"token": repr(row["token"])}).values() for row in rows]
    assert run_cli(*arguments).stdout == format_table(list(rows[0]), table_rows) + "\n"


def test_json_lines_are_written_back_with_their_scores(run_cli):
    language_model = fit_model("corpus.unit=word")
    language_model.save("model.bin")
    texts = ["The cat sat", "", "a mat\nWhy?"]
    lines = [f'{{"id": 1.10, "é": [{{}}],  "text": {json.dumps(text)} }}' for text in texts]
    write_file("in.jsonl", "\r\n".join(lines))
    process = run_cli("score", "model.bin", "in.jsonl", "--out=out.jsonl.gz", "--json")
    output_lines = gzip.decompress(Path("out.jsonl.gz").read_bytes()).decode().splitlines()
    for output_line, line in zip(output_lines, lines, strict=True):
        assert output_line.startswith(line[:-1])
    records = [json.loads(line) for line in output_lines]
    expected = language_model.score_texts(texts)
    assert [record["log_prob"] for record in records] == pytest.approx(expected)
    assert [record["token_count"] for record in records] == [4, 1, 5]
    assert json.loads(process.stdout)[0]["log_prob"] == pytest.approx(expected.sum())

    arguments = ["score", "model.bin", "-", "--format=jsonl", "--out=-"]
    scored_text = "\n".join(output_lines) + "\n"
    assert run_cli(*arguments, input="\n".join(lines)).stdout == scored_text
    assert "already has a field" in run_cli(*arguments, input=scored_text, status=2).stderr
    assert '"new_ppl"' in run_cli(*arguments, "--prefix=new_", input=scored_text).stdout


def test_parquet_is_written_back_with_its_column_types():
    pyarrow = pytest.importorskip("pyarrow", reason='pip install ".[parquet]"')
    parquet = pytest.importorskip("pyarrow.parquet")
    texts = [make_prose(length) for length in range(0, 3_000, 3)]
    table = pyarrow.table({"id": pyarrow.array(range(1_000), "int16"), "text": texts})
    Path("data/deep").mkdir(parents=True)
    parquet.write_table(table, "data/deep/a.parquet")
    parquet.write_table(table[:0], "data/empty.parquet")
    language_model = fit_model()
    score_files(language_model, ["data"], out="scored")
    scored = parquet.read_table("scored/deep/a.parquet")
    assert scored.select(["id", "text"]).equals(table)
    assert scored["log_prob"].to_pylist() == pytest.approx(language_model.score_texts(texts))
    assert parquet.read_table("scored/empty.parquet").schema == scored.schema


def test_failed_or_conflicting_output_loses_nothing():
    language_model = fit_model()
    write_records("in.jsonl", ["The cat"])
    write_file("mine.jsonl", "precious")
    write_file("bad.jsonl", '{"text": "The"}\n{"text": 5}\n')
    for path, out, message in [
        ("in.jsonl", "in.jsonl", "is an input"),
        ("in.jsonl", "mine.jsonl", "--force"),
        ("bad.jsonl", "new.jsonl", "bad.jsonl:2"),
        ("corpus.txt", "new.jsonl", "only to jsonl, parquet"),
    ]:
        with pytest.raises(HarnessError, match=message):
            score_files(language_model, [path], out=out)
    assert Path("mine.jsonl").read_text() == "precious"
    assert not Path("new.jsonl").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"caf\xe9", "`encoding`"),
        ("The".encode("utf-16-le"), "NUL"),
        (bytes(range(256)), "binary file"),
        (b"%PDF-1.4", "PDF"),
    ],
)
def test_unreadable_file_is_named(content, message):
    Path("text.txt").write_bytes(content)
    with pytest.raises(HarnessError, match=rf"^text\.txt is .*{message}"):
        score_files(fit_model(), ["text.txt"])

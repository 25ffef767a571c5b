"""Reading an ARPA file beside KenLM, and searching a text beside infini-gram."""

import json
import random
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from .timing import HARNESS, Command, Row, measure_commands, measure_once, write_config

ARPA_TEXT_MEGABYTES = (7, 40)
PHRASE_COUNT = 2_000
PHRASE_LENGTH = 30

# Each prints the seconds of its last line, and how many megabytes that added to the peak.
MEASURED_PROGRAM = """
import time
def get_peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1000
{}
start_peak = get_peak()
start_time = time.perf_counter()
{}
print(time.perf_counter() - start_time, get_peak() - start_peak)
"""
LOAD_MODEL = "from harness.plugins.model import LanguageModel; load = LanguageModel.load"
READ_PHRASES = "import json; phrases = [bytes(ids) for ids in json.load(open('phrases.json'))]"
WRITE_COUNTS = "json.dump([{} for phrase in phrases], open('{}.json', 'w'))"


def _run_program(python: str | Path, setup: str, statement: str) -> list[float]:
    command = [python, "-c", MEASURED_PROGRAM.format(setup, statement)]
    process = subprocess.run(command, capture_output=True, check=True)
    return list(map(float, process.stdout.split()[-2:]))


def compare_arpa_loading(text: bytes, repeats: int) -> Iterator[Row]:
    """The files are from `lmplz -o 5`. Each reader first loads a small one, as a warm-up."""
    for megabytes, name in [(0.1, "small"), *((size, "model") for size in ARPA_TEXT_MEGABYTES)]:
        Path("train.txt").write_text(text[: int(megabytes * 1e6)].decode("latin-1"), "utf-8")
        script = f"lmplz -o 5 -S 1G -T . --discount_fallback <train.txt >{name}.arpa"
        subprocess.run(["sh", "-c", script], capture_output=True, check=True)
        if name == "small":
            continue
        programs = [
            (LOAD_MODEL, "load('{}.arpa').score_text('a')"),
            ("import kenlm", "kenlm.Model('{}.arpa').score('a')"),
        ]
        warm_programs = [
            (f"{setup}; {call.format('small')}", call.format("model")) for setup, call in programs
        ]
        rounds = [
            [_run_program(sys.executable, *item) for item in warm_programs] for _ in range(repeats)
        ]
        own, peer = ([*map(median, zip(*runs, strict=True))] for runs in zip(*rounds, strict=True))
        commands = [
            [sys.executable, "-c", f"{setup}; {call.format('model')}"] for setup, call in programs
        ]
        own_process, peer_process = measure_commands(*commands, repeats=repeats)
        file_megabytes = Path("model.arpa").stat().st_size // 1_000_000
        for scope, own_cost, peer_cost in [
            ("the call", own, peer),
            ("the process", own_process, peer_process),
        ]:
            yield {
                "file MB": file_megabytes,
                "scope": scope,
                "seconds": own_cost[0],
                "KenLM seconds": peer_cost[0],
                "speed-up": f"{peer_cost[0] / own_cost[0]:.1f}x",
                "MB": round(own_cost[1]),
                "KenLM MB": round(peer_cost[1]),
            }


def compare_search(text: bytes, peer_python: Path, repeats: int) -> Iterator[Row]:
    """Both index one ASCII document by bytes, and must give equal counts for phrases from it."""
    text = text.decode("ascii", "ignore").encode()
    config = write_config(text + b"\0", "byte", split=f"ranges = [[{len(text)}, {len(text) + 1}]]")
    Path("data").mkdir(exist_ok=True)
    Path("data/text.jsonl").write_text(json.dumps({"text": text.decode()}) + "\n")
    options = ["--set=corpus.format=text", "--set=model={gate='unigram', baselines=[]}"]
    peer_script = (
        f"rm -rf index; {peer_python} -m infini_gram.indexing --data_dir $PWD/data "
        "--save_dir $PWD/index --token_dtype u8 --mem 8 --ulimit 1024"
    )
    commands: list[Command] = [[*HARNESS, "run", config, *options], ["sh", "-c", peer_script]]
    own_index, peer_index = measure_commands(*commands, repeats=repeats)
    measure_once([*commands[0], "--out=indexed"])

    starts = random.Random(0).sample(range(len(text) - PHRASE_LENGTH), PHRASE_COUNT)
    phrases = [list(text[start : start + PHRASE_LENGTH]) for start in starts]
    Path("phrases.json").write_text(json.dumps(phrases))
    own_setup = f"{LOAD_MODEL}; {READ_PHRASES}; model = load('indexed'); model.count_phrase('a')"
    peer_setup = (
        f"from infini_gram.engine import InfiniGramEngine; {READ_PHRASES}; engine = "
        "InfiniGramEngine('index', 0, vocab_size=255, token_dtype='u8', load_to_ram=True)"
    )
    programs: list[tuple[str | Path, str, str]] = [
        (sys.executable, own_setup, WRITE_COUNTS.format("model.count_phrase(phrase)", "own")),
        (
            peer_python,
            peer_setup,
            WRITE_COUNTS.format("engine.count(list(phrase))['count']", "peer"),
        ),
    ]
    rounds = [[_run_program(*program)[0] for program in programs] for _ in range(repeats)]
    if Path("own.json").read_bytes() != Path("peer.json").read_bytes():
        raise RuntimeError("the counts differ from infini-gram's")
    jobs = {
        "indexing, seconds": (own_index.seconds, peer_index.seconds),
        "a count, microseconds": [
            1e6 * median(times) / PHRASE_COUNT for times in zip(*rounds, strict=True)
        ],
    }
    for job, (value, peer_value) in jobs.items():
        speedup = f"{peer_value / value:.1f}x"
        yield {"job": job, "harness": value, "infini-gram": peer_value, "speed-up": speedup}

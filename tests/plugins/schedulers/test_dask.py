import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import (
    FEATURE_GRID,
    MLP,
    TIMEOUT_SECONDS,
    copy_project,
    get_figures,
    learn_programs,
    make_prose,
    make_set_options,
    run_cell,
    start_cli,
    wait_until,
    write_activations,
    write_feature,
    write_file,
)

import harness
from harness import HarnessError
from harness.plugins.model import LanguageModel
from harness.plugins.score import score_files

pytestmark = pytest.mark.slow

distributed = pytest.importorskip("distributed", reason='pip install ".[cluster]"')


@pytest.fixture
def start_cluster(tmp_path_factory, monkeypatch):
    @contextmanager
    def start(**options):
        with monkeypatch.context() as patch:  # the workers start where the user's plugins are not
            patch.chdir(tmp_path_factory.mktemp("workers"))
            cluster = distributed.LocalCluster(
                threads_per_worker=1, host="127.0.0.1", dashboard_address=None, **options
            )
        with cluster:
            yield cluster.scheduler_address

    return start


def test_cluster_gives_local_results_although_a_worker_is_killed(start_cluster):
    trigger = Path("kill-one-worker").absolute()
    body = f"""
        with suppress(OSError):
            os.remove({str(trigger)!r})
            os.kill(os.getpid(), 9)
        return contexts.entropy ** POWER
    """
    write_file("features/tables/power.txt", "2")
    write_file(
        "features/tables/_power.py",
        "import pathlib\nPOWER = int(pathlib.Path(__file__).with_name('power.txt').read_text())",
    )
    preamble = "import os\nfrom contextlib import suppress\nfrom .tables._power import POWER"
    write_feature("mine", body, preamble=preamble)
    expected = harness.run("small.toml", [FEATURE_GRID])
    trigger.touch()
    write_activations()
    with start_cluster(n_workers=2) as address:
        results = harness.run("small.toml", [FEATURE_GRID], "out", address)
        for method in ("programs.method=greedy", "programs.method=context"):
            assert learn_programs(method, scheduler=address) == learn_programs(method)
    assert not trigger.exists()
    assert get_figures(results) == get_figures(expected)
    assert LanguageModel.load(Path("out/cells", results[1]["key"])).log_probs("The").shape == (3,)
    assert all(result["reused"] for result in harness.run("small.toml", [FEATURE_GRID], "out"))


def test_edited_helper_in_another_directory_reaches_cells_and_workers(start_cluster):
    command = [*copy_project("copy"), "run", "small.toml", "--json", "--out=out"]
    command += make_set_options([*MLP, "model.views=word"])

    def run_copy(*options):
        [result] = json.loads(subprocess.check_output([*command, *options]))
        assert not result["reused"]
        return get_figures([result])

    original = run_copy()
    helper = Path("copy/plugins/_network/streams.py")
    helper.write_text(helper.read_text().replace("SYMBOL_LIMIT = 2**31 - 2", "SYMBOL_LIMIT = 3"))
    with start_cluster(n_workers=1) as address:
        remote = run_copy(f"--scheduler={address}")
    assert remote != original
    assert remote == run_copy("--out=other")


def test_worker_memory_limit_is_checked(start_cluster):
    write_file("corpus.txt", make_prose(500_000))
    overrides = ["model.depth=24", "fit.max_positions=500000"]
    with (
        start_cluster(n_workers=1, memory_limit="600MB") as address,
        pytest.raises(HarnessError, match=r"the limit is 0\.6 GB"),
    ):
        run_cell(*overrides, scheduler=address)


def test_lost_scheduler_gives_one_message():
    marker = Path("started").absolute()
    write_feature("mine", f"open({str(marker)!r}, 'w').close(); import time; time.sleep(9999)")
    dask_command = [sys.executable, "-m", "dask"]
    common_options = ["--host=127.0.0.1", "--scheduler-file=scheduler.json", "--no-dashboard"]
    common_options.append("--dashboard-address=127.0.0.1:0")
    scheduler = subprocess.Popen([*dask_command, "scheduler", "--port=0", *common_options])
    worker = subprocess.Popen([*dask_command, "worker", "--no-nanny", *common_options])
    try:
        wait_until(lambda: Path("scheduler.json").exists() and Path("scheduler.json").read_text())
        address = json.loads(Path("scheduler.json").read_text())["address"]
        arguments = ["run", "small.toml", "--set=model.features=mine", f"--scheduler={address}"]
        with start_cli(*arguments, stderr=subprocess.PIPE, text=True) as process:
            wait_until(marker.exists)
            scheduler.kill()
            _, messages = process.communicate(timeout=TIMEOUT_SECONDS)
    finally:
        for child in (scheduler, worker):
            child.kill()
            child.wait()
    assert process.returncode == 2
    errors = [line for line in messages.splitlines() if not line.startswith(("read ", "waiting "))]
    assert errors == [f"error: --scheduler {address}: the connection was lost"]


def test_cluster_scores_and_annotates_files_as_one_process_does(start_cluster):
    run_cell(out="out")
    language_model = LanguageModel.load("out")
    for seed in range(3):
        write_file(f"data/{seed}.jsonl", json.dumps({"text": make_prose(200, seed)}))
    with start_cluster(n_workers=1) as address:
        for by in ("file", "token"):
            rows = score_files(language_model, ["data"], by, scheduler=address)
            assert rows == score_files(language_model, ["data"], by)
        score_files(language_model, ["data"], out="remote", scheduler=address)
    score_files(language_model, ["data"], out="local")
    assert Path("remote/2.jsonl").read_bytes() == Path("local/2.jsonl").read_bytes()


@contextmanager
def start_foreign_cluster(preamble):
    """Yield the address of a cluster whose scheduler and worker first run `preamble`."""
    source = f"""if True:
        import sys
        {preamble}
        import distributed
        options = dict(host="127.0.0.1", dashboard_address=None, threads_per_worker=1)
        cluster = distributed.LocalCluster(n_workers=1, processes=False, protocol="tcp", **options)
        print(cluster.scheduler_address, flush=True)
        sys.stdin.read()
    """
    command = [sys.executable, "-c", source]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def test_worker_with_another_shard_task_is_refused():
    write_activations()
    copy_project("other")
    with open("other/plugins/_activations/shard_tasks.py", "a") as file:
        file.write("# another version\n")
    with (
        start_foreign_cluster("sys.path.insert(0, 'other')") as address,
        pytest.raises(HarnessError, match=r"a worker has a different .*shard_tasks\.py"),
    ):
        learn_programs(scheduler=address)


def test_cluster_without_the_package_gives_one_error():
    write_activations()
    with start_foreign_cluster("sys.modules['harness'] = None") as address:
        for run_job in (learn_programs, run_cell):
            with pytest.raises(HarnessError, match=r"a worker lacks a package.*harness"):
                run_job(scheduler=address)

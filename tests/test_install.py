"""The project as it is installed, and the engine without its plugins."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, write_feature


def run_python(*arguments, **options):
    process = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, **options
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.slow
def test_wheel_has_one_import_name_and_runs_the_quickstart():
    pytest.importorskip("hatchling", reason='pip install ".[test]"')
    run_python("-m", "hatchling", "build", "-t", "wheel", "-d", Path("dist").absolute(), cwd=ROOT)
    [wheel_path] = Path("dist").glob("*.whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        names = {name for name in wheel.namelist() if "dist-info" not in name}
        wheel.extractall("site")
    plugin_paths = ROOT.glob("plugins/**/*.py")
    assert {name.partition("/")[0] for name in names} == {"harness"}
    assert {f"harness/{path.relative_to(ROOT).as_posix()}" for path in plugin_paths} <= names

    def run_installed(*arguments):
        script = "import harness; assert harness.ROOT.parent.name == 'site'; harness.main()"
        return run_python("-c", script, *arguments, env=os.environ | {"PYTHONPATH": "site"})

    assert "quickstart" in run_installed("configs")
    run_installed("configs", "quickstart")
    shutil.copytree(ROOT / "features", "features")  # as in a clone
    results = json.loads(run_installed("run", "quickstart.toml", "--json"))
    assert [result["shadowing_files"] for result in results] == [{}, {}, {}]
    write_feature("fan_out", "return np.log1p(contexts.types)")
    assert "fan_out" in run_installed("run", "small.toml", "--set", "model.features=fan_out")


@pytest.mark.slow
def test_engine_and_features_run_without_plugins():
    shutil.copytree(ROOT / "features", "alone/features")
    shutil.copy(ROOT / "harness.py", "alone")
    output = run_python("alone/harness.py", "run", "small.toml", "--set=model.features=r", "--json")
    assert list(json.loads(output)[0]["theta"]) == ["r", "bias"]

import os
import pty
import termios
from contextlib import suppress

from helpers import start_cli, write_file

SLOW_COMMAND = """
    import sys, time, click, harness

    @harness.plugin("command")
    @click.command()
    def count():
        for step in range(3):
            print("tqdm" in sys.modules)
            harness.report_progress("counting sheep", step, 3)
            time.sleep(harness.PROGRESS_INTERVAL_SECONDS * 0.6)
        harness.print_result(str("tqdm" in sys.modules))
"""


def test_invalid_input_exits_with_status_2_and_one_message(run_cli):
    process = run_cli("run", "small.toml", "--json", "--set", "model.dept=3", status=2)
    assert process.stdout == ""
    assert process.stderr.count("\n") == 1
    assert "absent.toml" in run_cli("run", "absent.toml", status=2).stderr
    assert "Did you mean 'ablate'" in run_cli("abalte", status=2).stderr


def test_oracle_is_labelled(run_cli):
    output = run_cli("run", "small.toml", "--set=model.baselines=oracle").stdout
    assert "oracle (oracle: sees the answer)" in output


def test_progress_is_a_line_without_a_terminal(run_process):
    write_file("plugins/count.py", SLOW_COMMAND)
    process = run_process("count")
    assert "counting sheep: " in process.stderr
    assert "True" not in process.stdout


def test_progress_is_a_bar_on_a_terminal():
    write_file("plugins/count.py", SLOW_COMMAND)
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with start_cli("count", stderr=terminal) as process:
        os.close(terminal)
        screen = b""
        with suppress(OSError):  # reading fails once the process has exited
            while chunk := os.read(controller, 4096):
                screen += chunk
        was_imported = process.stdout.read().split()
    os.close(controller)
    assert b"counting sheep:" in screen
    assert b"%|" in screen
    assert (was_imported[0], was_imported[-1]) == (b"False", b"True")

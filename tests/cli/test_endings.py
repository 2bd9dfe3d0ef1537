"""What reaches the terminal and the log, also when Ctrl-C or a crash ends a command."""

import subprocess
import sys

import pytest

# `diffuse report` with the test's own code in place of its work.
PROGRAM = """
import ctypes, gc, logging, os, signal, sys, time, warnings
from diffuse.cli import logs
from diffuse.cli.commands import report
from diffuse.cli.main import main
from diffuse.utils import progress, signals
from diffuse.utils.files import absolute
signals._SECONDS_TO_CLEAN_UP = float(sys.argv[2])
ctrl_c = lambda *_: signal.raise_signal(signal.SIGINT)
def run(args):
    with logs.quiet_libraries() as log:
        logging.warning("chatter")
        exec(sys.argv[1])
    print("finished")
report.run = run
sys.exit(main(["report", "."]))
"""


def ending(code, folder, seconds_to_clean_up=60):
    command = [sys.executable, "-c", PROGRAM, code, str(seconds_to_clean_up)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    "code",
    [
        "ctrl_c()",
        "with signals.exiting_at_ctrl_c(): import swallowing",
        "gc.callbacks.append(ctrl_c); gc.collect()",
        "try: ctrl_c()\nexcept BaseException: raise OSError('something else')",
    ],
)
def test_ctrl_c_ends_a_command_whatever_it_strikes(code, tmp_path):
    (tmp_path / "swallowing.py").write_text(
        "import signal\ntry: signal.raise_signal(2)\nexcept BaseException as error: kept = error"
    )
    assert ending(code, tmp_path) == (130, "Interrupted.\n")


def test_a_library_that_swallows_ctrl_c_cannot_keep_a_command_going(tmp_path):
    code = "try: ctrl_c()\nexcept BaseException: pass\n"
    assert ending(f"{code}time.sleep(60)", tmp_path, 0.1) == (130, "Interrupted.\n")
    assert ending(code, tmp_path) == (130, "finished\nInterrupted.\n")


def test_an_echo_of_ctrl_c_does_not_cut_the_tidying_short(tmp_path):
    code = "try: ctrl_c()\nfinally: ctrl_c(); print('tidied')"
    assert ending(code, tmp_path) == (130, "tidied\nInterrupted.\n")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("os.write(2, b'F0000 Unknown flag\\n'); os._exit(1)", "F0000 Unknown flag\n"),
        ("log.keep_in(absolute('train.log')); ctypes.string_at(0)", "Fatal Python error: Segm"),
    ],
)
def test_a_crash_shows_its_last_words_and_nothing_earlier(code, words, tmp_path):
    status, said = ending(code, tmp_path)
    assert status and said.startswith(words)


def test_the_log_has_everything_and_the_terminal_only_diffuses_messages(tmp_path):
    code = "log.keep_in(absolute('train.log')); warnings.warn('old'); progress.warn('ours')"
    assert ending(code, tmp_path) == (0, "finished\nwarning: ours\n")
    logged = (tmp_path / "train.log").read_text()
    assert "root: chatter" in logged and "UserWarning: old" in logged and "ours" in logged


def test_a_failed_allocation_is_one_message(tmp_path):
    status, said = ending("import numpy; numpy.empty(2**60, 'uint8')", tmp_path)
    assert status == 2 and "1.00 EiB" in said and said.count("\n") == 1

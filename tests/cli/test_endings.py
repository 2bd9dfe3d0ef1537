"""Commands that end early: by Ctrl-C, or by a crash in native code."""

import subprocess
import sys

import pytest

# `diffuse report` with the test's own code in place of its work.
PROGRAM = """
import ctypes, gc, importlib, logging, os, signal, sys
from diffuse.cli import logs
from diffuse.cli.commands import report
from diffuse.cli.main import main
from diffuse.utils.files import absolute
ctrl_c = lambda *_: signal.raise_signal(signal.SIGINT)
def run(args):
    with logs.quiet_libraries() as log:
        exec(sys.argv[1])
    print("finished")
report.run = run
sys.exit(main(["report", "."]))
"""


def ending(code, folder):
    command = [sys.executable, "-c", PROGRAM, code]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    "code",
    [
        "ctrl_c()",
        "import swallowing",
        "gc.callbacks.append(ctrl_c); gc.collect()",
        "try: ctrl_c()\nexcept BaseException: pass",
        "try: ctrl_c()\nexcept BaseException: raise OSError('something else')",
    ],
)
def test_ctrl_c_ends_a_command_whatever_it_strikes(code, tmp_path):
    (tmp_path / "swallowing.py").write_text(
        "import signal\ntry: signal.raise_signal(2)\nexcept BaseException as error: kept = error"
    )
    assert ending(f"os.write(2, b'chatter')\n{code}", tmp_path) == (130, "Interrupted.\n")


def test_an_echo_of_ctrl_c_does_not_cut_the_tidying_short(tmp_path):
    code = "try: ctrl_c()\nfinally: ctrl_c(); print('tidied')"
    assert ending(code, tmp_path) == (130, "tidied\nInterrupted.\n")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("os.write(2, b'F0000 $(no) flag\\n'); os._exit(1)", "F0000 $(no) flag\n"),
        (
            "log.keep_in(absolute('train.log')); ctypes.string_at(0)",
            "Fatal Python error: Segmentation fault\nStack (most recent call first):\n",
        ),
    ],
)
def test_a_crash_shows_its_last_words_and_nothing_earlier(code, words, tmp_path):
    status, said = ending(f"os.write(2, b'chatter'); logging.warning('old'); {code}", tmp_path)
    assert status and said.startswith(
        f"error: The process ended abruptly. Its last words:\n{words}"
    )


def test_an_ordinary_end_shows_nothing_of_the_log(tmp_path):
    assert ending("os.write(2, b'chatter')", tmp_path) == (0, "finished\n")


def test_a_failed_allocation_is_one_message(tmp_path):
    status, said = ending("import numpy; numpy.empty(2**60, 'uint8')", tmp_path)
    assert status == 2 and "1.00 EiB" in said and said.count("\n") == 1

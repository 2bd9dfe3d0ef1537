"""The process-wide settings, and the messages that a Python user can take over."""

import logging
import os
import platform
import py_compile
import subprocess
import sys
import warnings

import pytest
import reference_run

import diffuse
from diffuse.cli.main import main
from diffuse.config import links
from diffuse.utils import progress, runtime

PROGRAM = """
import os, jax
from diffuse.utils import runtime

for cores in ({0}, {0, 1}, {5}):
    os.sched_getaffinity = lambda _: cores
    jax.config.update("jax_compilation_cache_dir", None)
    runtime.configure()
    print(jax.config.jax_compilation_cache_dir)
"""


def test_a_program_compiled_for_one_core_is_not_handed_to_two():
    found = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    one, two, another_one = found.splitlines()
    assert one == another_one != two
    assert one.startswith(os.environ["DIFFUSE_CACHE"])


SETTINGS = """
import ctypes, gc, logging, os, signal, sys
import jax, orbax.checkpoint
from kauldron import konfig

def settings():
    return {
        "environment": dict(os.environ),
        "jax": dict(jax.config.values),
        "mallopt": list(mallopt_calls),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": (logging.root.level, list(logging.root.handlers)),
        "path": list(sys.path),
        "meta_path": list(sys.meta_path),
        "hooks": (sys.excepthook, sys.unraisablehook, sys.dont_write_bytecode),
    }

def changed():
    return [name for name, value in settings().items() if value != before[name]]

mallopt_calls = []
sys.addaudithook(lambda _, given: given[-1:] == ("mallopt",) and mallopt_calls.append(1))
jax.devices()  # What the libraries set as they start is not diffuse's doing.
before = settings()

import diffuse
diffuse.load_config("dit")
diffuse.load(sys.argv[1]).sample(num=1)
print(changed())
diffuse.configure()
print(changed())
"""


def test_only_configure_changes_the_settings_of_a_users_process():
    set_by_diffuse = ("XLA_FLAGS", "TF_", "JAX_COMPILATION_CACHE_DIR")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(set_by_diffuse)}
    command = [sys.executable, "-c", SETTINGS, reference_run.folder()]
    found = subprocess.check_output(command, text=True, env=environment | {"JAX_PLATFORMS": "cpu"})
    opted_in = ["environment", "jax"] + ["mallopt"] * (platform.libc_ver()[0] == "glibc")
    assert found.splitlines() == ["[]", str(opted_in)]


def test_a_command_that_runs_a_network_opts_in(monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(runtime, "configure", lambda: calls.append("configure"))
    assert main(["sample", str(tmp_path), f"--out={tmp_path}/grid.png"]) == 2
    assert main(["score", str(tmp_path), str(tmp_path)]) == 2
    assert calls == ["configure"] * 2


def test_a_python_user_can_catch_or_filter_a_warning(tmp_path):
    cfg = diffuse.load_config("dit")
    cfg.aux.spare = 1
    with pytest.warns(diffuse.DiffuseWarning, match=r"Nothing reads aux\.spare"):
        links.check_all_are_read(cfg, ())
    with warnings.catch_warnings(
        record=True, action="ignore", category=diffuse.DiffuseWarning
    ) as w:
        links.check_all_are_read(cfg, ())
    assert w == []
    as_errors = warnings.catch_warnings(action="error", category=diffuse.DiffuseWarning)
    with as_errors, pytest.raises(diffuse.DiffuseWarning):
        diffuse.train(cfg, workdir=tmp_path)


def test_a_python_user_can_catch_or_silence_messages_and_progress(monkeypatch, capsys, caplog):
    def work():
        progress.say("Hello.")
        with progress.Progress("train", 2) as shown:
            shown.update(1)

    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    logger = logging.getLogger("diffuse")
    with caplog.at_level(logging.WARNING, "diffuse"):
        work()
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    work()
    assert caplog.messages == ["Hello.", "train  1/2"] and capsys.readouterr() == ("", "")


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_second_start_finds_bytecode_where_python_is_told_to_write_none(tmp_path, is_compiled):
    """A stand-in for Kauldron shows whether the installer compiled the libraries."""
    (tmp_path / "kauldron.py").touch()
    if is_compiled:
        py_compile.compile(tmp_path / "kauldron.py")
    program = (
        "import sys; from diffuse.cli import main; sys.prefix = 'environment';"
        "main._allow_bytecode(); import kauldron; print(kauldron.__cached__)"
    )
    cached = subprocess.check_output([sys.executable, "-Bc", program], cwd=tmp_path, text=True)
    assert list(tmp_path.rglob("kauldron*.pyc")) == [tmp_path / cached.strip()]
    assert cached.startswith("environment/") != is_compiled

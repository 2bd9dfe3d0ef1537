"""Writes that are whole or absent, after a kill and beside a live writer."""

import os
import signal
import subprocess
import sys

import pytest

from diffuse import UserError
from diffuse.utils import files

# Writes three files to a folder, or one file, and is killed at the n-th rename.
KILLED = """
import os, signal, sys
from diffuse.utils import files
out, left = sys.argv[1], int(sys.argv[2])
def trap(event, arguments):
    global left
    left -= event == "os.rename"
    if not left:
        signal.raise_signal(signal.SIGKILL)
sys.addaudithook(trap)
if out.endswith(".txt"):
    files.write_text(out, "old")
with files.filling(out) as folder:
    for name in "abc":
        (folder / name).write_text("old")
"""


def kill(out, rename):
    status = subprocess.run([sys.executable, "-c", KILLED, out, str(rename)]).returncode
    assert status == -signal.SIGKILL


def everything(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def test_a_retry_removes_a_killed_write(tmp_path):
    kill(tmp_path / "out.txt", 1)
    assert everything(tmp_path)
    (tmp_path / ".out.txt.0123abcd.partial").touch()  # Release 7ca1773 took no lock.
    (tmp_path / ".out.txt.mine.partial").touch()
    files.write_text(tmp_path / "out.txt", "new")
    assert everything(tmp_path) == [".out.txt.mine.partial", "out.txt"]


@pytest.mark.parametrize(("exists", "rename", "shown"), [(0, 1, ""), (1, 1, ""), (1, 4, "ab")])
def test_a_retry_fills_a_folder_that_a_killed_command_began(tmp_path, exists, rename, shown):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    kill(out, rename)
    assert sorted(path.name for path in out.glob("[!.]*")) == list(shown)
    with files.filling(out) as folder:
        (folder / "d").write_text("new")
    assert everything(tmp_path) == ["out", "out/d"]


def test_a_file_that_the_user_added_since_is_kept(tmp_path):
    kill(tmp_path, 3)
    (tmp_path / "c").write_text("mine")
    with pytest.raises(UserError, match="not an empty folder"):
        files.check_unused(tmp_path)
    assert everything(tmp_path) == ["c"] and (tmp_path / "c").read_text() == "mine"


def test_a_live_write_is_left_alone(tmp_path):
    with files.replacing(tmp_path / "out") as partial:
        partial.write_text("slow")
        files.write_text(tmp_path / "out", "quick")
    assert everything(tmp_path) == ["out"] and (tmp_path / "out").read_text() == "slow"


@pytest.mark.parametrize("exists", [False, True])
def test_two_commands_never_mix_their_files(tmp_path, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    with pytest.raises(UserError, match="not an empty"), files.filling(out) as slow:
        (slow / "slow").touch()
        with files.filling(out) as quick:
            (quick / "quick").touch()
        assert (slow / "slow").exists()
    assert everything(tmp_path) == ["out", "out/quick"]


def test_filling_a_folder_lists_it_once_and_not_for_each_file(tmp_path, monkeypatch):
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    with files.filling(tmp_path / "out") as folder:
        for number in range(20):
            files.write_text(folder / str(number), "")
    assert len(listed) == 1


@pytest.mark.parametrize("name", ["Projects [2026]", "a**", "a?"])
def test_a_folders_own_name_is_no_pattern(tmp_path, name):
    for folder in (name, "Projects 2", "ab"):
        files.write_text(tmp_path / folder / "in" / "x.txt", "")
    found = (files.absolute(tmp_path) / name).glob("*/*.txt")
    assert list(found) == [tmp_path / name / "in" / "x.txt"]


def test_a_pattern_in_a_bucket_is_refused_before_any_request():
    with pytest.raises(UserError, match="for a pattern"):
        files.check_bucket("memory://bucket/Projects [2026]/run")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("25 °C", "utf-8"),
        ("25 °C", "utf-8-sig"),
        ("猫 😀", "utf-16"),
        ("", "utf-8"),
        ("a.png,cat\n" * 50_000 + "b.png,Löwe\n", "utf-8"),
        ("file_name,label\na.png,Löwe\nb.png,Bär\n", "cp1252"),
        ("左上の赤い円\n右下の青い四角\n", "shift_jis"),
        ("кошка на окне", "cp1251"),
    ],
    ids=lambda value: value[:12],
)
def test_text_is_read_in_the_encoding_that_it_was_saved_in(text, encoding):
    assert files.decode_text(text.encode(encoding), "notes.txt") == text


def test_bytes_that_are_no_text_are_refused_by_name():
    with pytest.raises(UserError, match=r"photo\.txt is not text"):
        files.decode_text(bytes(range(256)), "photo.txt")

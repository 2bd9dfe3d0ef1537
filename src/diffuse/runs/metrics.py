"""`metrics.jsonl`: one object a line, with `step`, `collection` and scalars by name.

On a disk, writers append under a lock. An object store cannot append, so there every file that
grows is written to a local folder and uploaded whole. Each process then has a file in
`metrics.parts/`, and `publish` merges them.
"""

import contextlib
import functools
import json
import logging
import math
import os
import tempfile
import threading
import time
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import filelock
from etils import epath

from diffuse import migrations
from diffuse.utils import files

FILENAME = "metrics.jsonl"
TRAIN = "train"
Row = dict[str, Any]
_PARTS = "metrics.parts"
_SECONDS_BETWEEN_UPLOADS = 30.0
_BACKGROUND_LOCK = threading.Lock()
_UPLOAD_LOCK = threading.Lock()
_uploaded_versions: dict[str, tuple[int, int]] = {}


def read(run: epath.Path) -> list[Row]:
    """Returns the rows. Of those with the same `key`, only the last written counts."""
    return _merged(_sources(run))


def key(row: Row) -> tuple[int, str, str]:
    return row["step"], row["collection"], json.dumps(row.get("settings"), sort_keys=True)


def find(run: epath.Path, step: int, collection: str, settings: Mapping[str, Any]) -> Row | None:
    """Returns the row that an evaluator has already written with these settings."""
    wanted = key({"step": step, "collection": collection, "settings": settings})
    return next((row for row in read(run) if key(row) == wanted), None)


def append(run: epath.Path, row: Row) -> None:
    path = _appended_file(run)
    with _lock(run):
        # The trainer never repeats a step, and should not read the whole file at each one.
        if row["collection"] != TRAIN or _is_torn(path):
            others = [other for other in _rows(path) if key(other) != key(row)]
            files.write_text(path, _lines([*others, row]))
        else:
            path.parent.mkdir(exist_ok=True)
            with path.open("a") as file:
                file.write(_lines([row]))


def publish(run: epath.Path) -> None:
    """Makes the rows so far outlast this machine."""
    if not files.is_remote(run):
        with contextlib.suppress(FileNotFoundError):
            files.flush(run / FILENAME)
        return
    _upload(run)
    # Another writer's merge may miss these rows and land after this one. Each looks once more.
    while (merged := _lines(_merged(_uploaded(run)))) != _lines(_rows(run / FILENAME)):
        files.write_text(run / FILENAME, merged)


def publish_in_background(run: epath.Path) -> None:
    """Keeps an object store nearly up to date, without holding the trainer up."""

    def attempt() -> None:
        try:
            publish(run)
        except Exception:  # The next checkpoint publishes too, and then it is an error.
            logging.getLogger(__name__).exception("The logs were not uploaded.")
        time.sleep(_SECONDS_BETWEEN_UPLOADS)
        _BACKGROUND_LOCK.release()

    if files.is_remote(run) and _BACKGROUND_LOCK.acquire(blocking=False):
        threading.Thread(target=attempt, name="upload", daemon=True).start()


def forget_after(run: epath.Path, step: int) -> None:
    """Drops the rows of updates that were lost with a stopped trainer, and will be made again."""
    with _lock(run):
        for path in _sources(run):
            rows = _rows(path)
            if any(row["step"] > step for row in rows):
                files.write_text(path, _lines(row for row in rows if row["step"] <= step))


def is_baseline(name: str) -> bool:
    """Whether a scalar is what real data scores, which says nothing about the model."""
    return name.endswith("_real")


def local_folder(run: epath.Path) -> epath.Path:
    """Returns the local folder for a run's growing files: the run's own, if that is local."""
    return epath.Path(_temporary(run).name) if files.is_remote(run) else run


def _appended_file(run: epath.Path) -> epath.Path:
    return local_folder(run) / (_part_of_this_process() if files.is_remote(run) else FILENAME)


@functools.cache
def _part_of_this_process() -> str:
    """Names sort by the time that their writers started."""
    return f"{_PARTS}/{time.time_ns()}-{uuid.uuid4().hex[:8]}.jsonl"


def _sources(run: epath.Path) -> list[epath.Path]:
    return [*_uploaded(run), _appended_file(run)] if files.is_remote(run) else [run / FILENAME]


def _uploaded(run: epath.Path) -> list[epath.Path]:
    return [run / FILENAME, *(run / _PARTS / name for name in files.names_in(run / _PARTS))]


def _merged(paths: Iterable[epath.Path]) -> list[Row]:
    rows: dict[Any, Row] = {}
    for path in paths:
        for row in _rows(path):
            rows.pop(key(row), None)
            rows[key(row)] = row
    return list(rows.values())


def _rows(path: epath.Path) -> list[Row]:
    try:
        lines = path.read_bytes().splitlines()
    except FileNotFoundError:
        return []
    rows = []
    for line in lines:
        with contextlib.suppress(ValueError):  # A killed writer leaves half a line.
            rows.append(json.loads(line))
    whole = (row for row in rows if isinstance(row, dict) and {"step", "collection"} <= row.keys())
    return [migrations.settings(row) if "settings" in row else row for row in whole]


def _is_torn(path: epath.Path) -> bool:
    if not (path.exists() and os.path.getsize(path)):
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"


def _lines(rows: Iterable[Row]) -> str:
    """JSON has no NaN, so values that are not finite become null."""
    cleaned = (
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
        for row in rows
    )
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in cleaned)


def _lock(run: epath.Path) -> filelock.BaseFileLock:
    return filelock.FileLock(local_folder(run) / ".metrics.lock")


def _upload(run: epath.Path) -> None:
    """Copies whatever has changed since the last call."""
    with _UPLOAD_LOCK:
        for name in files.files_below(local_folder(run)):
            if name.rpartition("/")[2].startswith("."):
                continue
            path = local_folder(run) / name
            status = os.stat(path)
            if _uploaded_versions.get(os.fspath(path)) != (
                stamp := (status.st_size, status.st_mtime_ns)
            ):
                (run / name).write_bytes(path.read_bytes())
                _uploaded_versions[os.fspath(path)] = stamp


@functools.cache
def _temporary(run: epath.Path) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="diffuse-")

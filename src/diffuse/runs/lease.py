"""An object store has no lock. A trainer holds a lease instead: a file that it keeps rewriting."""

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import psutil
from etils import epath

from diffuse.errors import RunFailure, UserError
from diffuse.utils import files
from diffuse.utils.progress import say

FILENAME = "trainer.lease"
SECONDS_BETWEEN_BEATS = 5.0
SECONDS_TO_EXPIRY = 60.0
_SECONDS_TO_SETTLE = 1.0

_logger = logging.getLogger(__name__)


def is_held(run: epath.Path) -> bool:
    return _is_live(_read(run))


def is_free(run: epath.Path) -> bool:
    """A holder on another machine shows itself by its next beat, or else its lease runs out."""
    first = lease = _read(run)
    if _is_live(first) and first["machine"] != _machine():
        say(f"Waiting to see whether the trainer on {first['host']} is still alive.")
        deadline = time.monotonic() + SECONDS_TO_EXPIRY
        while lease == first and _is_live(lease):
            if time.monotonic() > deadline:  # The holder's clock is ahead of ours.
                return True
            time.sleep(0.5)
            lease = _read(run)
    return not _is_live(lease)


@contextlib.contextmanager
def held(run: epath.Path, refusal: str) -> Iterator[Callable[[], None]]:
    """Yields a check that raises once another trainer has taken the lease."""
    owner, ended, lost = uuid.uuid4().hex, threading.Event(), threading.Event()

    def beat() -> None:
        while not (lost.is_set() or ended.wait(SECONDS_BETWEEN_BEATS)):
            try:
                if _read(run).get("owner", owner) == owner:
                    _write(run, owner)
                else:
                    lost.set()
            except Exception:  # The store may answer again before the lease runs out.
                _logger.exception("The lease was not renewed.")

    def check() -> None:
        if lost.is_set():
            raise RunFailure(f"Another trainer has taken over {run}, so this one stops.")

    if not is_free(run):
        raise UserError(refusal)
    # Of two trainers that start together, the later write stands.
    _write(run, owner)
    time.sleep(_SECONDS_TO_SETTLE)
    if _read(run).get("owner") != owner:
        raise UserError(refusal)
    heart = threading.Thread(target=beat, name="lease", daemon=True)
    heart.start()
    try:
        yield check
    finally:
        ended.set()
        heart.join()
        with contextlib.suppress(OSError):  # It will run out.
            if _read(run).get("owner") == owner:
                (run / FILENAME).unlink()


def _write(run: epath.Path, owner: str) -> None:
    holder = {"host": socket.gethostname(), "machine": _machine(), "pid": os.getpid()}
    files.write_json(run / FILENAME, {"owner": owner, "time": time.time(), **holder})


def _read(run: epath.Path) -> dict[str, Any]:
    """A read that meets a beat may fail, which must not pass for a free folder."""
    for _ in range(3):
        if not (run / FILENAME).exists():
            break
        with contextlib.suppress(FileNotFoundError, ValueError):
            return json.loads((run / FILENAME).read_bytes())
    return {}


def _is_live(lease: dict[str, Any]) -> bool:
    if time.time() - lease.get("time", 0) > SECONDS_TO_EXPIRY:
        return False
    if lease["machine"] != _machine():
        return True
    try:
        return psutil.Process(lease["pid"]).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _machine() -> str:
    """Names the space in which a process number means something. Containers may share a name."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(epath.Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(parts)

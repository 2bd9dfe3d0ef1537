"""At most one trainer holds a run folder.

On a disk it holds a lock. An object store has none, so there it holds a lease: a file that it keeps
rewriting.
"""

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

import filelock
import psutil
from etils import epath

from diffuse.errors import RunFailure, UserError
from diffuse.utils import files
from diffuse.utils.progress import say

_LOCK_FILENAME = ".trainer.lock"
LEASE_FILENAME = "trainer.lease"
SECONDS_BETWEEN_HEARTBEATS = 5.0
SECONDS_TO_EXPIRY = 60.0
_SECONDS_TO_SETTLE = 1.0
_logger = logging.getLogger(__name__)


@contextlib.contextmanager
def held(run: epath.Path) -> Iterator[Callable[[], None]]:
    """Yields a check that raises once the folder is lost, which only a lease can be."""
    if files.is_remote(run):
        with _leased(run) as check:
            yield check
        return
    # The system frees the lock when its holder dies.
    lock = filelock.FileLock(run / _LOCK_FILENAME)
    try:
        # `is_held` takes the lock for an instant, which must not turn a trainer away.
        lock.acquire(timeout=1)
    except filelock.Timeout as error:
        raise _taken(run) from error
    try:
        yield lambda: None
    finally:
        lock.release()


def is_held(run: epath.Path) -> bool:
    if files.is_remote(run):
        return _is_live(_read_lease(run))
    if not (run / _LOCK_FILENAME).exists():
        return False
    try:
        with filelock.FileLock(run / _LOCK_FILENAME, timeout=0.2):
            return False
    except filelock.Timeout:
        return True
    except OSError:  # A folder that we may only read.
        return False


def check_free(run: epath.Path) -> None:
    if not (_lease_is_free(run) if files.is_remote(run) else not is_held(run)):
        raise _taken(run)


def _taken(run: epath.Path) -> UserError:
    return UserError(f"Another trainer is writing to {run}. Stop it, or choose another --workdir.")


def _lease_is_free(run: epath.Path) -> bool:
    """Waits for a remote holder's next heartbeat, or else until its lease runs out."""
    first = lease = _read_lease(run)
    if _is_live(first) and first["machine"] != _machine():
        say(f"Waiting to see whether the trainer on {first['host']} is still alive.")
        deadline = time.monotonic() + SECONDS_TO_EXPIRY
        while lease == first and _is_live(lease):
            if time.monotonic() > deadline:  # The holder's clock is ahead of ours.
                return True
            time.sleep(0.5)
            lease = _read_lease(run)
    return not _is_live(lease)


@contextlib.contextmanager
def _leased(run: epath.Path) -> Iterator[Callable[[], None]]:
    """Yields a check that raises once another trainer has taken the lease."""
    owner, ended, lost = uuid.uuid4().hex, threading.Event(), threading.Event()

    def renew() -> None:
        while not (lost.is_set() or ended.wait(SECONDS_BETWEEN_HEARTBEATS)):
            try:
                if _read_lease(run).get("owner", owner) == owner:
                    _write_lease(run, owner)
                else:
                    lost.set()
            except Exception:  # The store may answer again before the lease runs out.
                _logger.exception("The lease was not renewed.")

    def check() -> None:
        if lost.is_set():
            raise RunFailure(f"Another trainer has taken over {run}, so this one stops.")

    if not _lease_is_free(run):
        raise _taken(run)
    # Of two trainers that start together, the later write stands.
    _write_lease(run, owner)
    time.sleep(_SECONDS_TO_SETTLE)
    if _read_lease(run).get("owner") != owner:
        raise _taken(run)
    heartbeat = threading.Thread(target=renew, name="lease", daemon=True)
    heartbeat.start()
    try:
        yield check
    finally:
        ended.set()
        heartbeat.join()
        with contextlib.suppress(OSError):  # It will run out.
            if _read_lease(run).get("owner") == owner:
                (run / LEASE_FILENAME).unlink()


def _write_lease(run: epath.Path, owner: str) -> None:
    holder = {"host": socket.gethostname(), "machine": _machine(), "pid": os.getpid()}
    files.write_json(run / LEASE_FILENAME, {"owner": owner, "time": time.time(), **holder})


def _read_lease(run: epath.Path) -> dict[str, Any]:
    """A read that meets a heartbeat may fail, which must not pass for a free folder."""
    for _ in range(3):
        if not (run / LEASE_FILENAME).exists():
            break
        with contextlib.suppress(FileNotFoundError, ValueError):
            return json.loads((run / LEASE_FILENAME).read_bytes())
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

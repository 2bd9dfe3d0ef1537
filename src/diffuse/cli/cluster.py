"""Joins the processes of one run through `jax.distributed`, by flags or Slurm's environment."""

import argparse
import contextlib
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from diffuse.errors import RunFailure, UserError
from diffuse.utils.progress import say

_FLAGS = ("coordinator_address", "num_processes", "process_id")
_SECONDS_TO_LEAVE = 15.0


def settings(flags: argparse.Namespace, environment: Mapping[str, str]) -> dict[str, Any] | None:
    """Returns the arguments of `jax.distributed.initialize`, or None for a single process.

    JAX's own detection probes cloud metadata servers, so it runs only when it is asked for.
    """
    given = {name: getattr(flags, name) for name in _FLAGS if getattr(flags, name) is not None}
    if given.get("num_processes") == 1:
        return None
    if given.get("coordinator_address") == "auto":
        return given | {"coordinator_address": None}
    found = _from_slurm(environment) | given
    if not found:
        return None
    if missing := [f"--{name}" for name in _FLAGS if name not in found]:
        raise UserError(f"A run over several processes also needs {' and '.join(missing)}.")
    address, count, index = (found[name] for name in _FLAGS)
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"--coordinator_address is HOST:PORT or auto, not {address!r}.")
    if not 0 <= index < count:
        raise UserError(f"There is no process {index} among {count}. --process_id counts from 0.")
    if host in ("localhost", "[::1]") or host.startswith("127."):
        found["coordinator_bind_address"] = address  # JAX would listen on every interface.
    return found | {"cluster_detection_method": "deactivate"}


def join(flags: argparse.Namespace) -> None:
    import jax

    # A sweep's point trains and then evaluates in one process.
    if (chosen := settings(flags, os.environ)) is None or jax.distributed.is_initialized():
        return
    # That service takes SIGTERM for itself, and training would go on.
    jax.config.update("jax_enable_preemption_service", False)
    if chosen.get("process_id") == 0:
        say(f"Waiting for all processes to join at {chosen['coordinator_address'] or 'this one'}.")
    try:
        jax.distributed.initialize(**chosen)
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise RunFailure(f"The processes did not join: {cause}") from error


def leave() -> None:
    """Waits until every process leaves too."""
    import jax

    with contextlib.suppress(RuntimeError):  # One has died, and the caller has an error already.
        jax.distributed.shutdown()


@contextlib.contextmanager
def leaving_on_error() -> Iterator[None]:
    """A process that fails alone ends itself. JAX would wait for the others, which wait for it."""
    try:
        yield
    except BaseException as error:
        jax = sys.modules.get("jax")
        if jax and jax.distributed.is_initialized():
            if isinstance(error, UserError | RunFailure):  # All may have met it.
                farewell = threading.Thread(target=leave, daemon=True)
                farewell.start()
                farewell.join(_SECONDS_TO_LEAVE)
            if jax.distributed.is_initialized():
                say(_last_words(error))
                is_interrupted = isinstance(error, KeyboardInterrupt)
                os._exit(130 if is_interrupted else 2 if isinstance(error, UserError) else 1)
        raise


def _last_words(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    if isinstance(error, UserError | RunFailure | OSError):
        return f"error: {error}"
    if re.search(r"Gloo .*Connection (closed|reset)", str(error)):
        return "error: Another process of this run has ended. Start them all again to resume."
    return "".join(traceback.format_exception(error))


def _from_slurm(environment: Mapping[str, str]) -> dict[str, Any]:
    """Only `srun` sets these. A batch script's own commands stay single processes."""
    count = int(environment.get("SLURM_STEP_NUM_TASKS") or environment.get("SLURM_NTASKS") or 1)
    if count == 1 or not {"SLURM_STEP_NODELIST", "SLURM_PROCID"} <= environment.keys():
        return {}
    # The first of a list such as `node[007-009,012].site,other`.
    first = re.sub(r"\[(\d+)[^]]*\]", r"\1", environment["SLURM_STEP_NODELIST"]).split(",")[0]
    job = int(environment.get("SLURM_JOB_ID", 0)) + 64 * int(environment.get("SLURM_STEP_ID", 0))
    port = environment.get("JAX_COORDINATOR_PORT") or 61440 + job % 4096
    found: dict[str, Any] = {
        "coordinator_address": f"{first}:{port}",
        "num_processes": count,
        "process_id": int(environment["SLURM_PROCID"]),
    }
    # Tasks on one node that all see the same GPUs take an equal share each.
    tasks = -(-count // int(environment.get("SLURM_STEP_NUM_NODES", count)))
    gpus = len(list(filter(None, environment.get("CUDA_VISIBLE_DEVICES", "").split(","))))
    is_bound = gpus < int(environment.get("SLURM_GPUS_ON_NODE", gpus))
    if 1 < tasks <= gpus and not is_bound:
        start = int(environment["SLURM_LOCALID"]) * (gpus // tasks)
        found["local_device_ids"] = list(range(start, start + gpus // tasks))
    return found

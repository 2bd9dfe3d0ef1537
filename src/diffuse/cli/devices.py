"""Starts JAX: applies its flags, joins the run's other processes, and checks the platform."""

import argparse
import contextlib
import importlib.util
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from diffuse.cli.request import Request
from diffuse.errors import RunFailure, UserError, first_line, how_to_install, outcome, suggest
from diffuse.utils import runtime, signals
from diffuse.utils.progress import say

_WAYS_TO_A_PLATFORM = {
    "cpu": "pass --jax_platforms=cpu.",
    "gpu": f"{how_to_install('cuda')}\nFor a V100, or a driver before 580, the extra is `cuda12`.",
    "tpu": how_to_install("tpu"),
}
_FLAGS = ("coordinator_address", "num_processes", "process_id")
_SECONDS_TO_LEAVE = 15.0


def start(request: Request) -> None:
    if request.flags.deterministic:
        runtime.add_xla_flag("xla_gpu_deterministic_ops", "true")
    if request.flags.mode == "train_eval":
        # The trainer and the evaluator share the GPUs, so neither may take most of their memory.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    for name, text in request.jax_flags.items():
        if name == "jax_backend_target" and not importlib.util.find_spec("pathwaysutils"):
            raise UserError(
                "No installed backend uses --jax_backend_target, so it would be ignored. "
                "Remove it, or install the backend (pathwaysutils)."
            )
        if name not in jax.config.values:
            raise UserError(f"JAX has no flag --{name}. {suggest(name, jax.config.values)}")
        try:
            jax.config.update(name, _value(jax.config.meta[name][0], text))
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"--{name} cannot be {text!r} ({error}).") from error
    runtime.configure()
    _join_cluster(request.flags)
    try:
        found = jax.default_backend()
    except RuntimeError as error:
        raise UserError(f"JAX cannot start its backend: {error}") from error
    wanted = request.flags.require_platform
    if wanted not in (None, found):
        fix = _WAYS_TO_A_PLATFORM[wanted]
        raise UserError(
            f"--require_platform={wanted}, and JAX found only a {found}. Drop the flag, or {fix}"
        )


def start_for_checks() -> None:
    """Starts JAX on the CPU alone, which leaves the accelerators to this process's children."""
    import jax

    jax.config.update("jax_platforms", "cpu")
    runtime.configure()


def cluster_settings(
    flags: argparse.Namespace, environment: Mapping[str, str]
) -> dict[str, Any] | None:
    """Returns the arguments of `jax.distributed.initialize`, or None for a single process.

    JAX's own detection probes cloud metadata servers, so it runs only on request.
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


def leave_cluster() -> None:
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
                leaving = threading.Thread(target=leave_cluster, daemon=True)
                leaving.start()
                leaving.join(_SECONDS_TO_LEAVE)
            if jax.distributed.is_initialized():
                status, message = outcome(error) or _unexpected_outcome(error)
                say(message)
                os._exit(status)
        raise


def _value(kind: type | str, text: str) -> object:
    if kind is bool:
        return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
    return int(text) if kind is int else float(text) if kind is float else text


def _join_cluster(flags: argparse.Namespace) -> None:
    import jax

    # A sweep's point trains and then evaluates in one process.
    if (chosen := cluster_settings(flags, os.environ)) is None or jax.distributed.is_initialized():
        return
    # That service takes SIGTERM for itself, and training would go on.
    jax.config.update("jax_enable_preemption_service", False)
    if chosen.get("process_id") == 0:
        say(f"Waiting for all processes to join at {chosen['coordinator_address'] or 'this one'}.")
    try:
        jax.distributed.initialize(**chosen)
    except (RuntimeError, ValueError) as error:
        raise RunFailure(f"The processes did not join: {first_line(error)}") from error


def _unexpected_outcome(error: BaseException) -> tuple[int, str]:
    if isinstance(error, KeyboardInterrupt):
        return signals.INTERRUPTED_STATUS, "Interrupted."
    if re.search(r"Gloo .*Connection (closed|reset)", str(error)):
        return 1, "error: Another process of this run has ended. Start them all again to resume."
    return 1, "".join(traceback.format_exception(error))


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
    # Tasks on one node that all see the same GPUs take an equal part each.
    tasks = -(-count // int(environment.get("SLURM_STEP_NUM_NODES", count)))
    gpus = len(list(filter(None, environment.get("CUDA_VISIBLE_DEVICES", "").split(","))))
    is_bound = gpus < int(environment.get("SLURM_GPUS_ON_NODE", gpus))
    if 1 < tasks <= gpus and not is_bound:
        start = int(environment["SLURM_LOCALID"]) * (gpus // tasks)
        found["local_device_ids"] = list(range(start, start + gpus // tasks))
    return found

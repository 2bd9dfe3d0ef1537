"""`--slurm`: sbatch's own long options, as submitit takes them."""

import re
import shlex
from typing import Any

from diffuse.errors import UserError

_EXAMPLE = '--slurm="partition=gpu nodes=2 gpus-per-node=8 time=12:00:00"'
_SET_BY_THE_SWEEP = ("array", "error", "open_mode", "output", "signal", "wait", "wrap")
# A job that reaches its limit saves and is queued again, so any limit finishes the work.
_DEFAULT_MINUTES = 60


def parameters(text: str | None, name: str, parallel: int) -> dict[str, Any]:
    """Returns the arguments of `SlurmExecutor.update_parameters`."""
    options = parse(text or "")
    return {
        "job_name": re.sub(r"[^\w.-]", "_", name),
        "time": _DEFAULT_MINUTES,
        "array_parallelism": parallel,
        "stderr_to_stdout": True,
        "wckey": None,
        # Some clusters requeue only the jobs that ask for it.
        "additional_parameters": ({} if "no_requeue" in options else {"requeue": True}) | options,
    }


def parse(text: str) -> dict[str, str | bool]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UserError(f"--slurm has a fault ({error}). Write it like {_EXAMPLE}.") from error
    options: dict[str, str | bool] = {}
    for word in words:
        given, has_value, value = word.removeprefix("--").partition("=")
        # A line break would end the script's comment, and the rest would run as a command.
        if not (re.fullmatch(r"[a-z][a-z_-]+", given) and value.isprintable()):
            raise UserError(f"{word!r} is not a long option of sbatch. Write {_EXAMPLE}.")
        if (key := given.replace("-", "_")) in _SET_BY_THE_SWEEP:
            raise UserError(f"The sweep sets sbatch's {given} itself. Remove it from --slurm.")
        options[key] = value if has_value else True
    return options

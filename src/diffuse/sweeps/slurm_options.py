"""`--slurm`: sbatch's long options, as submitit takes them.

Slurm's variables would override a job's script, so only those that these options leave open stay.
"""

import contextlib
import math
import os
import re
import shlex
from collections.abc import Iterator, Mapping

from diffuse.errors import UserError
from diffuse.sweeps.launchers import outside_any_job

_EXAMPLE = '--slurm="partition=gpu nodes=2 gpus-per-node=8 time=12:00:00"'
_SET_BY_THE_SWEEP = ("array", "error", "open_mode", "output", "wait", "wrap")
# A job that reaches its limit saves and is queued again, so any limit finishes the work.
_DEFAULT_TIME = "60"
_MINUTES_IN_A_YEAR = 365 * 24 * 60
# Slurm may send its warning this much earlier than requested.
_SECONDS_EARLY = 60
_FILTERS = ("SQUEUE_", "SCANCEL_")
# `srun` reads any other `SLURM_*` or `SRUN_*` as an option, and would not run the job as requested.
_OF_THE_SITE = (
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_MPI_TYPE"),
    *("SLURM_CPU_BIND", "SLURM_HINT", "SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV"),
)
# An option's variable is named after it. These options and variables also settle the same thing.
_EQUIVALENTS = (
    {"time", "timelimit"},
    {"array", "array_inx"},
    {"requeue", "no_requeue"},
    {"mem", "mem_per_node", "mem_per_cpu", "mem_per_gpu"},
    {"gpus", "gpus_per_node", "gpus_per_task", "gpus_per_socket"},
    {"cpus_per_task", "cpus_per_gpu"},
    {"hint", "threads_per_core", "ntasks_per_core"},
    {"exclusive", "oversubscribe"},
    {"export", "export_env"},
    {"switches", "req_switch", "wait4switch"},
    {"cpu_freq", "cpu_freq_req"},
    {"bb", "burst_buffer"},
)


def parameters(text: str | None, name: str, parallel: int) -> dict[str, object]:
    """Returns the arguments of `SlurmExecutor.update_parameters`."""
    options = parse(text or "")
    minutes, seconds_to_save = _minutes(options), _seconds_to_save(options)
    options.pop("signal", None)
    return {
        "job_name": re.sub(r"[^\w.-]", "_", name),
        # By this, submitit tells a time limit from a pre-emption.
        "time": minutes,
        "signal_delay_s": seconds_to_save,
        # From 22.05 to 23.02, srun does not inherit this from sbatch.
        "srun_args": [f"--cpus-per-task={n}" for n in [options.get("cpus_per_task")] if n],
        "array_parallelism": parallel,
        "stderr_to_stdout": True,
        "wckey": None,
        # Some clusters requeue only the jobs that ask for it.
        "additional_parameters": ({} if "no_requeue" in options else {"requeue": True}) | options,
    }


def settled(text: str | None) -> dict[str, str | bool]:
    """Returns the options that no variable may override. Resuming needs `signal` and `requeue`."""
    return dict.fromkeys((*_SET_BY_THE_SWEEP, "signal", "requeue"), True) | parse(text or "")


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
    if options:
        _seconds_to_save(options)
    return options


@contextlib.contextmanager
def environment_for_submitting(options: Mapping[str, object]) -> Iterator[None]:
    """Leaves only the defaults, such as `SBATCH_ACCOUNT`, that none of the options settles."""
    import submitit  # Importing it reconfigures logging, so only a sweep on Slurm does.

    settled = {subject for option in options.items() for subject in _subjects(*option)}
    with outside_any_job():
        defaults = {
            name: value
            for name, value in os.environ.items()
            if (name.startswith("SBATCH_") or name in _OF_THE_SITE)
            and not settled & _subjects(name.partition("_")[2].lower(), value)
        }
        with submitit.helpers.clean_env([n for n in os.environ if n.startswith(_FILTERS)]):
            os.environ.update(defaults)
            yield


def environment_for_following() -> dict[str, str]:
    """With a filter such as `SQUEUE_STATES`, jobs that still run would seem to have ended."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}


def _minutes(options: dict[str, str | bool]) -> int:
    """Reads M, M:S, H:M:S, D-H, D-H:M or D-H:M:S, as sbatch does."""
    text = str(options.get("time", os.environ.get("SBATCH_TIMELIMIT", _DEFAULT_TIME)))
    if text.lower() in ("unlimited", "infinite", "-1"):
        return _MINUTES_IN_A_YEAR
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        given = "--slurm has time" if "time" in options else "The shell has SBATCH_TIMELIMIT"
        raise UserError(f"{given}={text}. Write minutes, HH:MM:SS or DAYS-HH:MM:SS.")
    units = (86400, 3600, 60, 1) if "-" in text else (3600, 60, 1)[text.count(":") < 2 :]
    seconds = sum(int(n) * unit for n, unit in zip(re.split("[-:]", text), units, strict=False))
    return math.ceil(seconds / 60) or _MINUTES_IN_A_YEAR


def _seconds_to_save(options: dict[str, str | bool]) -> int:
    """By default a tenth of the time limit, from 90 seconds to 10 minutes."""
    limit = 60 * _minutes(options)
    if "signal" not in options:
        return min(max(limit // 10, 90), 600)
    most = min(limit - _SECONDS_EARLY - 1, 2**16 - 1)
    given = re.fullmatch(r"(?:SIG)?USR2@(\d+)", str(options["signal"]))
    if not given or not 0 < int(given[1]) <= most:
        raise UserError(
            "In --slurm, write signal=USR2@SECONDS for the time that a point has to save before "
            f"its limit. With this time limit it is at most {most}."
        )
    return int(given[1])


def _subjects(option: str, value: object) -> set[str]:
    is_of_gpus = option in ("gres", "tres_per_task") and "gpu" in str(value)
    named = {option, "gpus"} if is_of_gpus else {option}
    return named.union(*(names for names in _EQUIVALENTS if names & named))

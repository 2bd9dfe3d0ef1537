"""Which of the user's variables Slurm's commands may read. They would override a job's script."""

import contextlib
import os
from collections.abc import Iterator, Mapping

import submitit

from diffuse.sweeps.jobs import outside_any_job

_FILTERS = ("SQUEUE_", "SCANCEL_")
# `srun` reads any other `SLURM_*` or `SRUN_*` as an option, and would not run the job as asked.
_OF_THE_SITE = (
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_MPI_TYPE"),
    *("SLURM_CPU_BIND", "SLURM_HINT", "SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV"),
)
# An option's variable is named after it. These options and variables also settle the same thing.
_RIVALS = (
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


@contextlib.contextmanager
def for_submitting(options: Mapping[str, object]) -> Iterator[None]:
    """Leaves only the defaults, such as `SBATCH_ACCOUNT`, that none of the options settles."""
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


def for_following() -> dict[str, str]:
    """With a filter such as `SQUEUE_STATES`, jobs that still run would seem to have ended."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}


def _subjects(option: str, value: object) -> set[str]:
    is_of_gpus = option in ("gres", "tres_per_task") and "gpu" in str(value)
    named = {option, "gpus"} if is_of_gpus else {option}
    return named.union(*(rivals for rivals in _RIVALS if rivals & named))

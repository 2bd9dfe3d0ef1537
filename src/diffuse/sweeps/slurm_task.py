"""What runs on each node of a point's Slurm job."""

import os
import signal
import subprocess

import submitit

from diffuse.sweeps.jobs import open_log
from diffuse.utils import files


class Task(submitit.helpers.Checkpointable):
    """Runs a command. At a pre-emption or a time limit it lets it save, and is queued again."""

    def __call__(self, command: list[str], log: str) -> int:
        signals: list[int] = []
        # On an object store, each process would replace the others' log. Slurm keeps theirs.
        is_logged = not files.is_remote(log) or os.environ.get("SLURM_PROCID", "0") == "0"
        with (
            open_log(log if is_logged else os.devnull) as file,
            subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=file if is_logged else None,
                stderr=subprocess.STDOUT,
            ) as process,
        ):

            def stop(number: int, frame: object) -> None:
                signals.append(number)
                process.terminate()

            signal.signal(signal.SIGTERM, stop)
            requeue = signal.signal(signal.SIGUSR2, stop)
            status = process.wait()
        if status == 0 or not signals:
            return status
        # Otherwise Slurm has cancelled the job, or has queued it again already.
        if _is_still_running():
            signal.signal(signal.SIGUSR2, requeue)
            signal.raise_signal(signal.SIGUSR2)
        # No result is written, since the work is not over. A failure could end the other nodes.
        raise SystemExit(0)


def _is_still_running() -> bool:
    job = submitit.JobEnvironment().job_id
    query = ["squeue", "--noheader", "--format=%T", f"--jobs={job}"]
    return subprocess.run(query, capture_output=True, text=True).stdout.split() == ["RUNNING"]

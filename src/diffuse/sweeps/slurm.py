"""Runs jobs on Slurm, as a job array, through submitit.

submitit follows jobs through `sacct`, which not every cluster has. This follows `squeue`.
"""

import dataclasses
import hashlib
import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence

import submitit
from etils import epath
from submitit.core.utils import FailedJobError

from diffuse.errors import UserError
from diffuse.sweeps import slurm_options
from diffuse.sweeps.launchers import Job, open_log
from diffuse.utils import files
from diffuse.utils.progress import say

FORMAT_VERSION = 1
_LARGEST_ARRAY = 1000  # Slurm's default MaxArraySize is 1,001.
_MOST_TIME_LIMITS = 100
_SECONDS_FOR_A_RESULT = 30.0  # A shared file system shows new files late.
_USUAL_REASONS = ("None", "Priority", "Resources", "JobArrayTaskLimit", "BeginTime", "Cleaning")


@dataclasses.dataclass
class _Submitted:
    """`digest` is that of the command in the queue, which an earlier sweep may have put there."""

    job: Job
    id: str
    digest: str
    gone_since: float | None = None


class SlurmLauncher:
    def __init__(self, sweep_folder: epath.Path, options: str | None, parallel: int | None) -> None:
        self._parameters = slurm_options.parameters(
            options, sweep_folder.name, parallel or _LARGEST_ARRAY
        )
        self._settled = slurm_options.settled(options)
        if missing := [name for name in ("sbatch", "srun", "squeue") if not shutil.which(name)]:
            raise UserError(
                f"There is no {missing[0]} here. Run this on a cluster's login node, or drop "
                "--launcher=slurm."
            )
        self._folder = _slurm_folder(sweep_folder)
        self._waiting: list[Job] = []
        self._submitted: dict[str, _Submitted] = {}
        self._notes_shown: set[str] = set()
        self._is_stopping = False
        self._started = self._next_poll = time.monotonic()

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._submitted)

    def submit(self, jobs: Sequence[Job]) -> None:
        """Jobs that an earlier command left in the queue are followed, and not submitted again."""
        if not jobs:
            return
        if (queue := self._queue()) is None:
            raise UserError("Slurm does not answer, so nothing was submitted. Try again later.")
        earlier = self._read_record()
        for job in jobs:
            if (found := earlier.get(job.name)) and found["id"] in queue:
                self._submitted[job.name] = _Submitted(job, found["id"], found["digest"])
            else:
                self._waiting.append(job)
        if self._submitted:
            say(f"Slurm     following {len(self._submitted)} jobs that are already in the queue")
        self._started = self._next_poll = time.monotonic()
        self._submit_array()

    def poll(self) -> dict[str, int | str]:
        now = time.monotonic()
        if now < self._next_poll:
            return {}
        # The controller serves everyone, so a long sweep polls it less often.
        self._next_poll = now + min((now - self._started) / 30, 30)
        if not self._submitted:
            self._submit_array()
        if (queue := self._queue()) is None:
            return {}
        news: dict[str, int | str] = {}
        for name, submitted in list(self._submitted.items()):
            if submitted.id in queue:
                news[name] = "queued" if queue[submitted.id] == "PENDING" else "running"
            elif (status := self._exit_status(submitted)) is not None:
                del self._submitted[name]
                if submitted.digest == _digest(submitted.job) or self._is_stopping:
                    news[name] = status
                else:
                    self._waiting.append(submitted.job)
                    news[name] = "queued"
        return news

    def stop(self, *, force: bool) -> None:
        self._waiting.clear()
        self._is_stopping, self._started, self._next_poll = True, time.monotonic(), 0
        if ids := [submitted.id for submitted in self._submitted.values()]:
            how = ["--signal=KILL"] if force else []
            environment = slurm_options.environment_for_following()
            subprocess.run(["scancel", "--quiet", *how, *ids], env=environment, process_group=0)
        if force:
            self._submitted.clear()

    def leave(self) -> dict[str, int | str]:
        return {}

    def _submit_array(self) -> None:
        jobs, self._waiting = self._waiting[:_LARGEST_ARRAY], self._waiting[_LARGEST_ARRAY:]
        if not jobs:
            return
        executor = submitit.SlurmExecutor(self._folder, max_num_timeout=_MOST_TIME_LIMITS)
        executor.update_parameters(**self._parameters)
        try:
            with slurm_options.environment_for_submitting(self._settled):
                made = executor.map_array(Task(), [j.command for j in jobs], [j.log for j in jobs])
        except FailedJobError as error:
            causes = "\n  ".join(line for line in str(error).splitlines() if line.strip())
            raise UserError(
                f"Slurm refused the sweep. Correct --slurm or the SBATCH_* variables.\n  {causes}"
            ) from error
        record = self._read_record()
        for job, submitted in zip(jobs, made, strict=True):
            self._submitted[job.name] = _Submitted(job, submitted.job_id, _digest(job))
            record[job.name] = {"id": submitted.job_id, "digest": _digest(job)}
        files.write_json(
            self._folder / "jobs.json", {"format_version": FORMAT_VERSION, "jobs": record}
        )
        say(f"Slurm     job {made[0].job_id.partition('_')[0]}, of {len(jobs)} points")

    def _read_record(self) -> dict[str, dict[str, str]]:
        record = files.read_record(self._folder / "jobs.json", FORMAT_VERSION)
        return record["jobs"] if record else {}

    def _queue(self) -> dict[str, str] | None:
        """Returns the state of each of the user's jobs, or None if Slurm did not answer."""
        query = ["squeue", "--all", "--array", "--noheader", "--format=%i|%T|%r"]
        answer = subprocess.run(
            [*query, f"--user={os.getuid()}"],
            capture_output=True,
            text=True,
            env=slurm_options.environment_for_following(),
            process_group=0,
        )
        if answer.returncode:
            self._note_once(f"squeue failed ({answer.stderr.strip()})")
            return None
        rows = [line.split("|", 2) for line in answer.stdout.splitlines() if line.count("|") > 1]
        ours = {submitted.id for submitted in self._submitted.values()}
        for job, state, reason in rows:
            if job in ours and state == "PENDING" and reason not in _USUAL_REASONS:
                self._note_once(f"Slurm holds the points back ({reason})")
        return {job: state for job, state, _ in rows}

    def _note_once(self, message: str) -> None:
        if message not in self._notes_shown:
            self._notes_shown.add(message)
            say(f"note: {message}.")

    def _exit_status(self, submitted: _Submitted) -> int | None:
        job: submitit.SlurmJob[int] = submitit.SlurmJob(self._folder, submitted.id)
        if job.paths.result_pickle.exists():
            if job.exception() is None:
                return job.result()
        elif self._is_stopping:
            return 1
        else:
            submitted.gone_since = submitted.gone_since or time.monotonic()
            if time.monotonic() - submitted.gone_since < _SECONDS_FOR_A_RESULT:
                return None
        lines = files.last_lines(epath.Path(job.paths.stdout), 4)
        lines.append(f"error: Slurm's job {submitted.id} ended early. See {job.paths.stdout}.")
        with open_log(submitted.job.log) as log:
            log.write("".join(f"{line}\n" for line in lines).encode())
        return 1


class Task(submitit.helpers.Checkpointable):
    """Runs on each node. At a pre-emption or a time limit, the point saves and is queued again."""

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


def _slurm_folder(sweep_folder: epath.Path) -> epath.Path:
    """Slurm writes only to a file system, and reads `%` and `\\` in a path as a pattern.

    The path stands in the script's comments too, where a line break would start a command.
    """
    text = os.fspath(sweep_folder)
    if not files.is_remote(text) and text.isprintable() and not {"%", "\\"} & set(text):
        return sweep_folder / "slurm"
    return files.cache_dir("slurm") / hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _digest(job: Job) -> str:
    return hashlib.sha256(json.dumps(job.command).encode()).hexdigest()[:16]


def _is_still_running() -> bool:
    job = submitit.JobEnvironment().job_id
    query = ["squeue", "--noheader", "--format=%T", f"--jobs={job}"]
    return subprocess.run(query, capture_output=True, text=True).stdout.split() == ["RUNNING"]

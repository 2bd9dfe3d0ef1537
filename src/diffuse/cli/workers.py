"""Child processes of the launcher: a sweep's points, and the evaluator beside a trainer.

This module is also their program. A point trains and then evaluates in one process, so that it
loads the libraries once.
"""

import json
import os
import signal
import stat
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from diffuse.cli.main import main
from diffuse.errors import RunFailure, UserError
from diffuse.utils import runtime
from diffuse.utils.progress import say, warn

if TYPE_CHECKING:
    from diffuse.cli.request import Request
    from diffuse.training import Trainer

_NOT_FOR_THE_EVALUATOR = (
    *("mode", "eval_names", "workdir", "bucket", "prefix", "require_platform"),
    *("coordinator_address", "num_processes", "process_id"),
)


def command(stages: Sequence[Sequence[str]]) -> list[str]:
    """Returns the command that runs `diffuse train` with each list of arguments in order."""
    # A point may name classes from modules beside the sweep file, which are on this path.
    order = {"stages": stages, "path": sys.path, "program": sys.argv[0]}
    return [sys.executable, "-P", "-u", "-m", __name__, json.dumps(order)]


class Evaluation:
    """The evaluator process of `--mode=train_eval`, which runs beside the trainer.

    On exit it waits for the last score, or after an interruption stops the evaluator.
    """

    def __init__(self, request: "Request", trainer: "Trainer", names: list[str]) -> None:
        self._request, self._trainer = request, trainer
        self._names = names
        if request.flags.eval_names is None:
            # The trainer itself runs those that are due every so many steps.
            periodic = [evaluator.name for evaluator in trainer.evaluators_due(trainer.last_step)]
            self._names = [name for name in names if name not in periodic] or names
        if request.flags.mode == "train_eval" and not names:
            raise UserError("The config has no evaluators. Add one, or use --mode=train.")
        self._process: subprocess.Popen[bytes] | None = None
        self._is_training = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._is_training = False
        try:
            can_score = kind is None or (issubclass(kind, Exception) and self._trainer.saved_step)
            if self._process and can_score:
                self._finish(self._process, is_reported=kind is None)
        finally:
            self.stop()

    def start(self) -> None:
        process = self._process = self._launch()

        def report() -> None:
            if process.wait() and self._is_training:
                warn(
                    f"The evaluator {_describe_exit(process)}. Training goes on, and the "
                    "evaluator gets another try at the last checkpoint."
                )

        threading.Thread(target=report, name="evaluator", daemon=True).start()

    def stop(self) -> None:
        process, self._process, self._is_training = self._process, None, False
        if process:
            with process:
                process.kill()

    def _finish(self, first: subprocess.Popen[bytes], is_reported: bool) -> None:
        if first.poll() is None:
            say("Waiting for the evaluator to score the last checkpoint.")
        if not first.wait():
            return
        self.stop()
        second = self._process = self._launch()
        outcome = "failed again" if second.wait() else "then scored the last checkpoint"
        message = (
            f"The evaluator {_describe_exit(first)}, and {outcome}. The checkpoints are whole."
        )
        if is_reported:
            raise RunFailure(message)
        say(f"error: {message}")  # The trainer's own error follows.

    def _launch(self) -> subprocess.Popen[bytes]:
        import jax

        arguments = self._request.arguments(without=_NOT_FOR_THE_EVALUATOR)
        arguments += [f"--workdir={self._trainer.workdir}", f"--eval_names={','.join(self._names)}"]
        arguments += ["--num_processes=1"]
        if jax.default_backend() == "tpu":  # A chip serves one process.
            arguments += ["--jax_platforms=cpu"]
        # In a session of its own it gets no Ctrl-C, and this process alone decides when it ends.
        return subprocess.Popen(command([arguments]), stdin=subprocess.PIPE, start_new_session=True)


def is_this_process() -> bool:
    return getattr(sys.modules["__main__"].__spec__, "name", None) == __name__


def _main() -> int:
    # Slurm warns every process of a job with this signal, and it is meant for the parent.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    runtime.keep_freed_memory()
    if stat.S_ISFIFO(os.fstat(0).st_mode):
        threading.Thread(target=_stop_with_parent, daemon=True).start()
    order = json.loads(sys.argv[1])
    sys.path[:], sys.argv[0] = order["path"], order["program"]
    for arguments in order["stages"]:
        if status := main(["train", *arguments]):
            return status
    return 0


def _stop_with_parent() -> None:
    """The parent holds the other end of stdin, which closes however it ends, even by SIGKILL."""
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _describe_exit(process: subprocess.Popen[bytes]) -> str:
    if process.returncode < 0:
        return f"was killed by {signal.Signals(-process.returncode).name}"
    return f"failed with status {process.returncode}"


if __name__ == "__main__":
    sys.exit(_main())

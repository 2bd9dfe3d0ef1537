"""`--mode=train_eval`: an evaluator process beside the trainer. This module is also its program."""

import os
import signal
import subprocess
import sys
import threading
from typing import TYPE_CHECKING, Self

from diffuse.errors import RunFailure, UserError
from diffuse.utils.progress import say, warn

if TYPE_CHECKING:
    from diffuse.cli.request import Request
    from diffuse.training import Trainer

_NOT_FOR_THE_EVALUATOR = (
    *("mode", "eval_names", "workdir", "bucket", "prefix", "require_platform"),
    *("coordinator_address", "num_processes", "process_id"),
)


class Evaluation:
    """At its end it waits for the last score, or after an interruption stops the evaluator."""

    def __init__(self, request: "Request", trainer: "Trainer", names: list[str]) -> None:
        self._request, self._trainer = request, trainer
        self._names = names
        if request.flags.eval_names is None:
            # The trainer itself runs those that are due every so many steps.
            own = [evaluator.name for evaluator in trainer.evaluators_due(trainer.last_step)]
            self._names = [name for name in names if name not in own] or names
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
                    f"The evaluator {_ending(process)}. Training goes on, and the "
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
        message = f"The evaluator {_ending(first)}, and {outcome}. The checkpoints are whole."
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
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *arguments],
            stdin=subprocess.PIPE,
            stderr=_terminal(),
            start_new_session=True,
        )


def is_this_process() -> bool:
    return sys.argv[0] == __file__


def _terminal() -> int | None:
    """This process's own descriptor 2 leads to its log."""
    try:
        return sys.stderr.fileno()
    except OSError:
        return None


def _ending(process: subprocess.Popen[bytes]) -> str:
    if process.returncode < 0:
        return f"was killed by {signal.Signals(-process.returncode).name}"
    return f"failed with status {process.returncode}"


def _end_with_the_trainer() -> None:
    """The pipe closes however the trainer's process ends, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    from diffuse.cli.main import main

    threading.Thread(target=_end_with_the_trainer, daemon=True).start()
    sys.exit(main(["train", *sys.argv[1:]]))

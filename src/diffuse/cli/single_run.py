"""Trains, evaluates, tests or prints one config."""

import contextlib
import logging
import os
import re
import shlex
import tempfile
from typing import TYPE_CHECKING

from kauldron import konfig

from diffuse.cli import devices, logs, workers
from diffuse.cli.request import Request
from diffuse.config.run_config import check_trusted
from diffuse.errors import UserError
from diffuse.reports import page
from diffuse.runs import locking, modules, record
from diffuse.utils import files, runtime, signals
from diffuse.utils.progress import say, warn

if TYPE_CHECKING:
    from diffuse.training import Trainer

_logger = logging.getLogger(__name__)


def run(request: Request) -> int:
    flags, cfg = request.flags, request.config()
    names = request.eval_names(cfg)
    if not (flags.dry_run or flags.is_test):
        check_run_folder(request, cfg)
    if flags.is_test:
        os.environ["HF_HUB_OFFLINE"] = "1"
        os.environ["WANDB_MODE"] = "offline"
    # In this order, so that a process's error reaches the terminal.
    with devices.leaving_on_error(), logs.quiet_libraries() as log, contextlib.ExitStack() as stack:
        with signals.exiting_at_ctrl_c(), runtime.loading_libraries():
            devices.start(request)
            from diffuse.training import hosts
            from diffuse.training.building import build, summary

        if not hosts.is_first():
            log.discard_all()
        if flags.resume is not None and not flags.allow_imports:
            check_trusted(flags.resume)
        # Another run may take the next number while these processes list the bucket.
        cfg.workdir = hosts.on_first(lambda: cfg.workdir)
        trainer = build(cfg)
        if flags.is_test:
            folder = hosts.on_first(lambda: stack.enter_context(tempfile.TemporaryDirectory()))
            trainer = trainer.smoke_test(folder)
        if flags.dry_run:
            from diffuse.training import cost

            trainer.check()
            config = repr(cfg).removeprefix("<ConfigDict[").removesuffix("]>")
            print(config, summary(trainer), sep="\n", flush=True)
            print(cost.of_a_step(trainer))
        elif flags.is_test:
            state, _ = trainer.train()
            done = {evaluator.name for evaluator in trainer.evaluators_due(1)}
            for name in (name for name in names if name not in done):
                trainer.evals[name].evaluate(state, 1)
            say(f"The test passed: one step, and the evaluators {', '.join(names) or '(none)'}.")
        elif request.evaluates:
            trainer.check()
            log.keep_in(trainer.workdir / "eval.log")
            _log_start(trainer)
            trainer.continuous_eval(names, all_checkpoints=flags.all_checkpoints)
            if hosts.is_first() and not workers.is_this_process():
                page.write_at_end(trainer.workdir)
        else:
            return _train(request, trainer, log, cfg)
    return 0


def check_run_folder(request: Request, cfg: konfig.ConfigDict) -> None:
    """Makes the checks that need no trainer, so that they answer at once."""
    folder = request.weights_folder(cfg)
    if request.evaluates and record.read(folder) is None and not locking.is_held(folder):
        raise UserError(
            f"There is no run in {folder} to evaluate. Train it first, or name its folder with "
            + ("--from_run." if request.flags.from_run else "--workdir.")
        )
    if not request.evaluates:
        locking.check_free(folder)


def _train(request: Request, trainer: "Trainer", log: logs.Log, cfg: konfig.ConfigDict) -> int:
    from diffuse.training import Interrupted, hosts
    from diffuse.training.building import summary

    has_evaluator = request.flags.mode == "train_eval" and hosts.is_first()
    evaluation = workers.Evaluation(request, trainer, request.eval_names(cfg))
    with contextlib.ExitStack() as at_end, evaluation:

        def begin(step: int) -> None:
            if step < trainer.last_step:
                say(summary(trainer))
            log.keep_in(trainer.workdir / "train.log")
            _log_start(trainer)
            if hosts.is_first():
                at_end.enter_context(page.recording_outcome(trainer.workdir))
            if has_evaluator:
                evaluation.start()

        try:
            trainer.train(command=request.recorded_command(), show_progress=True, on_start=begin)
        except Interrupted as stop:
            say(f"{stop} To go on:  {request.hint()}")
            evaluation.stop()
            return 128 + stop.number
        if request.flags.mode == "train_eval":
            devices.leave_cluster()  # The other processes must not wait for the last score.
    _say_what_is_next(request, trainer)
    return 0


def _say_what_is_next(request: Request, trainer: "Trainer") -> None:
    from diffuse.models.sample_request import flag_for
    from diffuse.tasks import Forecasting, Generation

    folder = files.shortened(trainer.workdir)
    samples = trainer.workdir / "samples"
    if grids := [name for name in files.names_in(samples) if re.fullmatch(r"\d+\.png", name)]:
        say(f"Pictures  {files.shortened(samples / grids[-1])}")
    if name := trainer.checkpointer.keep_best:
        best = trainer.checkpointer.best_step
        if best:
            say(f"Best      step {best}, by {name}")
        else:
            warn(f"No checkpoint has a score named {name!r}, so keep_best has kept none.")
    if trainer.saved_step < trainer.num_train_steps:
        say(f"Paused at step {trainer.saved_step}. To go on:  {request.hint(without=['stop_at'])}")
        return
    commands = []
    if "fid" in trainer.evals and request.flags.mode != "train_eval":
        commands.append(request.hint("--eval_names=fid", without=["stop_at"]))
    if isinstance(trainer.model, Forecasting):
        words = ["diffuse", "forecast", folder, trainer.train_ds.source, "--out=forecast.npz"]
        words += ["--allow_imports"] * bool(modules.named_in(trainer.model.to_json()))
        commands.append(shlex.join(words))
    elif isinstance(trainer.model, Generation):
        inputs = [
            f"{flag_for(name)}={_placeholder(name, condition.input_shape(name))}"
            for condition in trainer.model.description.conditions
            for name in condition.inputs
        ]
        inputs = [word for flag in inputs for word in flag.split()]
        inputs += ["--allow_imports"] * bool(modules.named_in(trainer.model.to_json()))
        commands.append(shlex.join(["diffuse", "sample", folder, *inputs, "--out=grid.png"]))
    for index, command in enumerate(commands):
        say(f"{'' if index else 'Next':10}{command}")


def _placeholder(name: str, shape: tuple[int, ...]) -> str:
    return "PATH" if shape else "TEXT" if name == "prompt" else "NUMBER"


def _log_start(trainer: "Trainer") -> None:
    from diffuse.training.building import summary

    _logger.debug("Commit %s\n%s\n%r", record.commit(), summary(trainer), trainer.raw_cfg)

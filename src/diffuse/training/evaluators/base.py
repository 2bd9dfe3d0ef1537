"""What diffuse's evaluators share: when they run, which weights they see, and how they report."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np
from kauldron import kd
from kauldron.evals import run_strategies

from diffuse.errors import UserError, suggest
from diffuse.models import weights
from diffuse.runs import metrics
from diffuse.training import hosts
from diffuse.training.step import AVERAGES


@dataclasses.dataclass(frozen=True)
class OnRequest(run_strategies.RunStrategy):
    """Runs only for `--eval_names`. Kauldron's strategies for that need its cluster launcher."""

    def should_eval_in_train(self, step: int) -> bool:
        return False


class Result(NamedTuple):
    """Numbers by name, a uint8 HWC picture, and text to store beside the numbers."""

    scalars: dict[str, float]
    picture: np.ndarray | None = None
    notes: dict[str, str] = {}  # noqa: RUF012


class Evaluator(kd.evals.EvaluatorBase):
    """Subclasses define `measure`.

    Attributes:
        every: Also runs during training, this many updates apart and after the last.
        ema: The name of a weight average, "none" for the weights as trained, or a relative length
            to rebuild from snapshots. By default, the trainer's first average.
    """

    every: int | None = None
    ema: str | float | None = None
    run: Any = OnRequest()
    discard_opt: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.every is not None:
            if self.every < 1:
                raise UserError(f"An evaluator runs at least 1 step apart, not {self.every}.")
            object.__setattr__(self, "run", kd.evals.EveryNSteps(self.every, skip_first=True))

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """Returns all that the result depends on besides the checkpoint, as JSON."""
        inherited = {field.name for field in dataclasses.fields(Evaluator)} - {"ema"}
        names = [field.name for field in dataclasses.fields(self) if field.name not in inherited]
        settings = {name: getattr(self, name) for name in names}
        if (source := self.base_cfg.checkpointer.run) != self.base_cfg.workdir:
            settings["from_run"] = str(source)
        return settings

    def check(self) -> None:
        """Refuses bad settings before any work."""
        names = [*self.base_cfg.averages, weights.RAW]
        if isinstance(self.ema, str) and self.ema not in names:
            raise UserError(f"The trainer has no average {self.ema!r}. {suggest(self.ema, names)}")

    def smoke_test(self) -> Self:
        """Returns a copy that is quick and downloads nothing."""
        return self

    def params(self, state: kd.train.TrainState, step: int) -> Any:
        """Returns the weights that `ema` chooses."""
        if isinstance(self.ema, float):
            # This step's snapshots may still be on their way to the disk.
            hosts.together(self.base_cfg.checkpointer.wait_until_finished)
            return {weights.NETWORK: weights.read(self.base_cfg.checkpointer.run, step, self.ema)}
        name = self.ema or next(iter(self.base_cfg.averages), weights.RAW)
        return hosts.whole(
            state.params if name == weights.RAW else state.collections[AVERAGES][name]
        )

    def recorded(self, step: int) -> metrics.Row | None:
        """Returns the row of `metrics.jsonl` for this step and these settings, if there is one."""
        run = self.base_cfg.workdir
        row = metrics.find(run, step, self.name, self.settings())
        if row and "picture" in row:
            # Other settings draw to the same file.
            rows = [r for r in metrics.read(run) if metrics.key(r)[:2] == (step, self.name)]
            return row if row == rows[-1] and (run / row["picture"]).exists() else None
        return row

    def evaluate(self, state: kd.train.TrainState, step: int) -> dict[str, Any]:
        """Returns the row of `metrics.jsonl`. It measures only what is not there yet."""
        row = hosts.on_first(lambda: self.recorded(step))
        if row is None:
            result = self.measure(state, step)
            row = hosts.on_first(lambda: self._record(result, step))
        unshown = ("step", "collection", "settings", "picture")
        values = [
            f"{name} {value:.5g}" if isinstance(value, float) else f"{name} {value}"
            for name, value in row.items()
            if name not in unshown
        ]
        if values:
            print(f"step {step}, {self.name}: {', '.join(values)}", flush=True)
        return row

    def _record(self, result: Result, step: int) -> metrics.Row:
        notes: dict[str, Any] = {**result.notes, "settings": self.settings()}
        if result.picture is not None:
            path = self.writer.write_picture(step, result.picture)
            notes["picture"] = f"{path.parent.name}/{path.name}"
        self.writer.write_scalars(step, result.scalars, **notes)
        return {"step": step, "collection": self.name, **result.scalars, **notes}

"""The base of diffuse's evaluators: when they run, which weights they see, and how they report."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from kauldron import kd
from kauldron.evals import run_strategies

from diffuse.data.dataset import digest
from diffuse.errors import UserError, suggest
from diffuse.models import weights
from diffuse.runs import checkpoints, live_values, metrics, modules
from diffuse.training import hosts
from diffuse.training.step import AVERAGES
from diffuse.utils.progress import warn
from diffuse.utils.trees import Json, Params


@dataclasses.dataclass(frozen=True)
class OnRequest(run_strategies.RunStrategy):
    """Runs only for `--eval_names`. Kauldron's strategies for that need its cluster launcher."""

    def should_eval_in_train(self, step: int) -> bool:
        return False


class Result(NamedTuple):
    """Scalars by name, a uint8 HWC picture, and text to store beside the numbers.

    `previews` are files to put beside the picture, by suffix.
    """

    scalars: dict[str, float]
    picture: np.ndarray | None = None
    notes: dict[str, str] = {}  # noqa: RUF012
    previews: Mapping[str, bytes] = {}


def check_finite(values: npt.ArrayLike, what: str) -> None:
    """As bytes or as ranks, NaN would pass for ordinary values."""
    if not np.isfinite(values).all():
        raise UserError(f"The {what} hold NaN or infinity. Try an earlier checkpoint.")


class Evaluator(kd.evals.EvaluatorBase):
    """Subclasses define `measure`.

    Attributes:
        every: Also runs during training, this many updates apart and after the last.
        ema: The name of a weight average, "none" for the weights as trained, or a relative length
            to rebuild from snapshots. By default, the trainer's first average.
    """

    every: int | None = None
    ema: str | float | None = None
    run: run_strategies.RunStrategy = OnRequest()
    discard_opt: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.every is not None:
            if self.every < 1:
                raise UserError(f"An evaluator runs at least 1 step apart, not {self.every}.")
            object.__setattr__(self, "run", kd.evals.EveryNSteps(self.every, skip_first=True))

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        raise NotImplementedError

    def settings(self) -> Json:
        """Returns the evaluator's fields. A run keeps a row for each step and settings."""
        inherited = {field.name for field in dataclasses.fields(Evaluator)} - {"ema"}
        names = [field.name for field in dataclasses.fields(self) if field.name not in inherited]
        settings = {name: getattr(self, name) for name in names}
        if (source := self.base_cfg.checkpointer.run) != self.base_cfg.workdir:
            settings["from_run"] = str(source)
        return settings

    def counts(self) -> Json:
        """Returns what its scores cost, to store beside them."""
        return {}

    def fingerprints(self, step: int) -> dict[str, str]:
        """Returns a hash of each thing that may change under the same settings, such as a file.

        When one changes, the row is measured again. One that is gone is left out.
        """
        found = {"code": self._code, "values": self._values}
        if (source := self.base_cfg.checkpointer.run) != self.base_cfg.workdir:
            found["from_run"] = checkpoints.identity(
                checkpoints.checkpoint_folder(source, step)
            ).hex()
        return {name: value[:32] for name, value in found.items() if value}

    @functools.cached_property
    def _code(self) -> str:
        """A hash of the user's modules behind this class, if there are any."""
        sources = modules.needed(self._classes)
        return modules.fingerprint(sources) if sources else ""

    @functools.cached_property
    def _values(self) -> str:
        """A hash of what those modules read as they run."""
        found = live_values.digests(self._classes)
        return digest(found) if found else ""

    @property
    def _classes(self) -> list[str]:
        return [f"{kind.__module__}:{kind.__qualname__}" for kind in type(self).__mro__]

    def check(self) -> None:
        """Refuses bad settings before any work."""
        _ = self._code, self._values  # An edit during training does not change what runs.
        names = [*self.base_cfg.averages, weights.RAW]
        if isinstance(self.ema, str) and self.ema not in names:
            raise UserError(f"The trainer has no average {self.ema!r}. {suggest(self.ema, names)}")

    def params(self, state: kd.train.TrainState, step: int) -> Params:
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
        then = row.get("fingerprints") if row else None
        if then and then != then | self.fingerprints(step):
            return None
        if row and "picture" in row:
            # Other settings write to the same file.
            rows = [r for r in metrics.read(run) if metrics.key(r)[:2] == (step, self.name)]
            return row if row == rows[-1] and (run / row["picture"]).exists() else None
        return row

    def evaluate(self, state: kd.train.TrainState, step: int) -> metrics.Row:
        """Returns the row of `metrics.jsonl`. It measures only what is not there yet."""
        row = hosts.on_first(lambda: self.recorded(step))
        # Taken first, since a guide may train on during the measurement.
        fingerprints = hosts.on_first(lambda: self.fingerprints(step))
        if row is None:
            result = self.measure(state, step)
            row = hosts.on_first(lambda: self._record(result, step, fingerprints))
        unshown = ("step", "collection", "settings", "fingerprints", "picture")
        values = [
            f"{name} {value:.5g}" if isinstance(value, float) else f"{name} {value}"
            for name, value in row.items()
            if name not in unshown
        ]
        if values:
            print(f"step {step}, {self.name}: {', '.join(values)}", flush=True)
        return row

    def _record(self, result: Result, step: int, fingerprints: dict[str, str]) -> metrics.Row:
        if bad := [name for name, value in result.scalars.items() if not math.isfinite(value)]:
            warn(f"{self.name} gave NaN or infinity for {', '.join(bad)}. It stores null.")
        counts = self.counts() if result.scalars else {}
        notes: Json = {**counts, **result.notes, "settings": self.settings()}
        if fingerprints:
            notes["fingerprints"] = fingerprints
        if result.picture is not None:
            path = self.writer.write_picture(step, result.picture, result.previews)
            notes["picture"] = f"{path.parent.name}/{path.name}"
        self.writer.write_scalars(step, result.scalars, **notes)
        return {"step": step, "collection": self.name, **result.scalars, **notes}

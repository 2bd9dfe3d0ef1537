"""Rolls a forecast model out: each frame that it draws joins the history of the next."""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from diffuse.conditions import Calendar, History, StaticFields
from diffuse.conditions.history import check_inflation
from diffuse.data import messages, times
from diffuse.data.frames import Frames, open_frames
from diffuse.data.transitions import Change
from diffuse.diffusion import sampling
from diffuse.diffusion.guidance import NetworkDenoiser, Wrapper
from diffuse.diffusion.network import MISSING
from diffuse.diffusion.sampling import Sampler
from diffuse.diffusion.solvers import Solver
from diffuse.errors import UserError
from diffuse.models import batch_runner, inference
from diffuse.models.description import Description
from diffuse.models.validation import Trained, as_array
from diffuse.pictures import Scale
from diffuse.scores import gaps
from diffuse.scores.ensembles import EnsembleScores
from diffuse.utils import memory
from diffuse.utils.progress import warn
from diffuse.utils.trees import Params

LEADS, MEMBERS = 10, 8
# A history whose mean is this many stds from the training data's is in other units.
_FARTHEST = 30
# The correlation of the noise that inflation adds, from one lead to the next.
_PERSISTENCE = 0.8


def parts_of(model: Description) -> tuple[Change, History]:
    """Refuses a model that does not forecast."""
    histories = [c for c in model.conditions if isinstance(c, History)]
    if not (isinstance(model.kind, Change) and histories):
        raise UserError("This model does not forecast. Train one with --cfg=forecast.")
    for other in model.conditions:
        if not isinstance(other, History | Calendar | StaticFields):
            raise UserError(
                f"A roll-out cannot advance the condition {other.name!r}. Keep History, Calendar "
                "and StaticFields in model.conditions."
            )
    return model.kind, histories[0]


def frames_for(model: Description, source: Any, **options: Any) -> Frames:
    """Opens data as the model's was read, and refuses any that is not like it."""
    kind, _ = parts_of(model)
    frames = open_frames(source, len(kind.sides), kind.channel_names, **options)
    kind.check(frames, model.channels)
    return frames


@dataclasses.dataclass(frozen=True)
class RollOut:
    """A checked request for forecasts, from the frames at `starts` and those before them."""

    model: Trained
    frames: Frames
    starts: np.ndarray
    leads: int
    members: int
    seed: int
    sampler: Sampler
    guide: Trained | None = None
    batch_size: int | None = None
    inflation: float | None = None

    def __post_init__(self) -> None:
        model, frames, length = self.model.description, self.frames, self._history.shape[0]
        for name, count in ("leads", self.leads), ("members", self.members):
            if not isinstance(count, numbers.Integral) or count < 1:
                raise UserError(f"{name} is {count!r}. It must be a whole number, 1 or more.")
        inference.check_sampler(model, self.sampler, self.guide.description if self.guide else None)
        check_inflation(self._inflation)
        batch_runner.check(self.members, self.seed, self.batch_size)
        size = 4 * self.members * self.leads * math.prod(frames.shape)
        memory.require(2 * size, "The forecast from one start", "Ask for fewer leads or members.")
        edges = frames.recording.edges
        for start in self.starts.tolist():
            if not 0 <= start < len(frames):
                raise UserError(
                    f"{frames.name} has the frames 0 to {len(frames) - 1}, and none at {start}. "
                    "Give the position of the last known frame."
                )
            if (known := start + 1 - (first := edges[edges <= start].max())) < length:
                cause = "the start of the data" if not first else "a gap in time or a new sequence"
                raise UserError(
                    f"The model needs a history of {length} frames, and {frames.name} has "
                    f"{messages.counted(int(known), 'frame')} from {cause} up to position {start}. "
                    "Give more history, or a later start."
                )

    @property
    def kind(self) -> Change:
        return parts_of(self.model.description)[0]

    @functools.cached_property
    def times(self) -> np.ndarray | None:
        """The time of each forecast frame, as (starts, leads), if the data has times."""
        frames, kind = self.frames, self.kind
        step = frames.step or (kind.step if kind.in_seconds == frames.in_seconds else None)
        if frames.recording.times is None or step is None:
            return None
        return times.later(frames.recording.times[self.starts], step, self.leads)

    def new_scores(self) -> EnsembleScores:
        return EnsembleScores(self.members, self.leads, self.frames.shape[-1], self.kind.weights)

    def forecasts(self, scores: EnsembleScores | None = None) -> Iterator[np.ndarray]:
        """Yields (members, leads, *frame) for each start, and adds each to any `scores`."""
        model, sampler = self.model.description, self.sampler
        history_at = functools.lru_cache(maxsize=2)(self._history_at)
        calendar = next((c for c in model.conditions if isinstance(c, Calendar)), None)
        phases = self._phases(calendar)

        def labels_at(rows: np.ndarray) -> dict[str, Any]:
            own = {"phases": phases[rows // self.members]}
            return {calendar.name: calendar.encode(own)} if calendar else {}

        def inputs_at(rows: np.ndarray) -> tuple[np.ndarray]:
            return (np.stack([history_at(row // self.members) for row in rows.tolist()]),)

        grid = np.asarray(sampler.grid(model.process, sampler.steps), np.float32)
        wrappers = inference.guidance_of(model, sampler, self.guide)
        static = {c.name: c.values for c in model.conditions if isinstance(c, StaticFields)}
        batches = batch_runner.run(
            _roll_out,
            (model, sampling.as_solver(sampler.solver), self.leads),
            (
                self.model.params,
                wrappers,
                grid,
                static,
                np.float32(self._inflation),
                np.uint32(self.seed),
            ),
            self.model.on_devices,
            labels_at,
            inputs_at,
            len(self.starts) * self.members,
            self.batch_size,
        )
        paths = itertools.chain.from_iterable(batch for batch, _ in batches)
        for start in self.starts.tolist():
            forecast = np.stack(list(itertools.islice(paths, self.members)))
            last = self.frames.read(np.array(start))
            is_missing = np.isnan(last) | model.never_observed
            if not (np.isfinite(forecast) | is_missing).all():
                raise UserError(
                    f"The forecast from position {start} grew to NaN or infinity. Try fewer leads, "
                    "more solver steps or a model that has trained for longer."
                )
            forecast[..., is_missing] = np.nan
            if scores:
                scores.add(forecast, self.frames.following(start, self.leads), last)
            yield forecast

    @property
    def _history(self) -> History:
        return parts_of(self.model.description)[1]

    @property
    def _inflation(self) -> float:
        return next(x for x in (self.inflation, self._history.inflation, 1.0) if x is not None)

    def _phases(self, calendar: Calendar | None) -> np.ndarray:
        if self.times is not None and times.are_dates(self.times):
            return times.phases(self.times)
        if calendar:
            problem = f"The model was trained with the time, and {self.frames.name} has no dates"
            fix = "Give data with a time coordinate, or `time` in Python."
            if not calendar.dropout:
                raise UserError(f"{problem}. {fix}")
            warn(f"{problem}, so the forecast is less sharp. {fix}")
        return np.full((len(self.starts), self.leads, 2), np.nan, np.float32)

    def _history_at(self, index: int) -> np.ndarray:
        model, own, start = self.model.description, self._history, int(self.starts[index])
        history = self.frames.read(start + np.arange(1 - own.shape[0], 1))
        if np.isnan(history[-1]).all():
            raise UserError(
                f"Frame {start} of {self.frames.name} is all NaN. Choose another start."
            )
        trained, given = Scale(own.mean, own.std), Scale.of(history).mean
        is_far = np.abs(trained.standardised(np.array(given))) > _FARTHEST
        is_far &= ~np.isnan(history).reshape(-1, len(given)).all(axis=0)
        for channel in np.flatnonzero(is_far).tolist():
            name = self.kind.channel_names[channel] if self.kind.channel_names else channel
            raise UserError(
                f"The variable {name} averages {given[channel]:.4g} in {self.frames.name}, and was "
                f"{own.mean[channel]:.4g} ± {own.std[channel]:.2g} in training. Give it in the "
                "model's units."
            )
        if model.missing or not np.isnan(history).any():
            return history
        warn(
            "The history has missing values, and the training data had none. The network is given "
            "their nearest neighbours, and those of the last frame stay missing."
        )
        return gaps.filled(history[None], own.mean)[0]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _roll_out(
    model: Description,
    solver: Solver,
    leads: int,
    params: Params,
    wrappers: tuple[Wrapper, ...],
    grid: jax.Array,
    static: dict[str, jax.Array],
    inflation: jax.Array,
    seed: jax.Array,
    rows: jax.Array,
    by_lead: dict[str, jax.Array],
    history: jax.Array,
) -> jax.Array:
    """Returns (rows, leads, *frame). `by_lead` has the conditions that are known in advance.

    Inflation stands for the model's own error, which outlasts a step. So what it adds to the start
    noise is red in time, as in the stochastic physics of weather models.
    """
    process, network, condition = model.process, model.bind(params), parts_of(model)[1]
    of_one = functools.partial(process.noise, shape=model.shape)
    fixed = {name: jnp.broadcast_to(x, (len(rows), *x.shape)) for name, x in static.items()}

    def draw(lead: jax.Array | int, index: jax.Array | int) -> jax.Array:
        return batch_runner.per_row(of_one, seed, rows, lead * (len(grid) + 1) + index)

    def advance(carry: Any, lead: jax.Array) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        history, red = carry
        kept = jnp.where(lead > 0, _PERSISTENCE, 0)
        red = kept * red + jnp.sqrt(1 - kept**2) * draw(lead, len(grid))
        white = jnp.minimum(inflation, 1)
        noise = white * draw(lead, 0) + jnp.sqrt(inflation**2 - white**2) * red

        labels: Any = fixed | {name: values[:, lead] for name, values in by_lead.items()}
        labels[condition.name] = condition.encode({"history": history})
        labels |= {MISSING: jnp.isnan(history[:, -1])} if model.missing else {}
        denoise = NetworkDenoiser(network, process, labels, wrappers)
        x = sampling.sample(
            denoise, process, solver, grid, noise, lambda index: inflation * draw(lead, index + 1)
        )
        change = inference.decode(model, x)
        if condition.conserved:
            is_known = ~(jnp.isnan(history[:, -1]) | model.never_observed)
            drift = change.mean(axis=range(1, x.ndim - 1), keepdims=True, where=is_known)
            change -= jnp.where(np.isin(range(model.channels), condition.conserved), drift, 0)
        frame = history[:, -1] + change
        return (jnp.concatenate([history[:, 1:], frame[:, None]], axis=1), red), frame

    start = history, jnp.zeros((len(rows), *model.shape))
    return jax.lax.scan(advance, start, jnp.arange(leads))[1].swapaxes(0, 1)


def history_as_frames(model: Description, history: Any, time: Any = None) -> Frames:
    """Takes an array of frames and perhaps the time of its last, or what has its own times."""
    kind, own = parts_of(model)
    if hasattr(history, "to_dataset"):  # An `xarray.DataArray`.
        name = kind.channel_names[0] if kind.channel_names else "values"
        history = history.to_dataset(name=history.name or name)
    if isinstance(history, str) or hasattr(history, "data_vars") or hasattr(history, "__fspath__"):
        frames = frames_for(model, history)
    else:
        values = as_array(history, "history", np.asarray)
        if model.image_shape not in (values.shape[1:], (*values.shape[1:], 1)) or not len(values):
            raise UserError(
                f"The history has the shape {values.shape}, and the model's grid and variables "
                f"need {own.shape}: frames first, and channels last. More frames may come before."
            )
        frames = Frames.of(values[-own.shape[0] :].reshape(-1, *model.image_shape), "`history`")
    if time is None:
        return frames
    try:
        last = np.array([time if hasattr(time, "calendar") else np.datetime64(time, "us")])
    except ValueError:
        raise UserError(f"`time` is {time!r}. Give a date, such as '2019-03-24T06:00'.") from None
    if not (kind.step and kind.in_seconds):
        raise UserError("This model's data had no dates, so it has no use for `time`.")
    stamps = np.r_[times.later(last, -kind.step, len(frames) - 1)[0, ::-1], last]
    recording = dataclasses.replace(frames.recording, times=stamps)
    return Frames(dataclasses.replace(frames.dataset, recording=recording))

"""Scores and plots ensemble forecasts of the held-out frames."""

import functools
from collections.abc import Sequence

import numpy as np
from kauldron import kd

from diffuse import plots
from diffuse.data import times
from diffuse.data.dataset import stratified
from diffuse.errors import UserError
from diffuse.models import serialising
from diffuse.models.forecasting import RollOut, parts_of
from diffuse.scores.ensembles import EnsembleScores
from diffuse.training.evaluators.base import Evaluator, Result
from diffuse.utils.trees import Json

_MOST_PLOTTED = 4


class Forecasts(Evaluator):
    """Fair CRPS, RMSE and the spread-skill ratio, beside persistence.

    It stores the mean of each over the leads, and its value at each, as `crps_at_1`. Since
    variables may differ in their units, `relative_crps` is the mean over them of the CRPS over
    persistence's error. The picture has these by lead, a rank histogram, and one forecast.

    Attributes:
        num_examples: The starts, spread over the held-out frames.
        leads: Fewer are drawn where the held-out frames do not reach so far.
    """

    num_examples: int = 16
    members: int = 8
    leads: int = 6
    seed: int = 0
    batch_size: int | None = None

    def settings(self) -> Json:
        settings = {k: v for k, v in super().settings().items() if k != "batch_size"}
        data = self.base_cfg.train_ds.held_out.info.fingerprint
        return settings | {
            "sampler": serialising.describe(self.base_cfg.model.sampler),
            "data": data,
        }

    def check(self) -> None:
        super().check()
        parts_of(self.base_cfg.model.description)
        if min(self.num_examples, self.leads, self.members - 1) < 1:
            raise UserError(f"{self.name} needs at least one start, one lead and two members.")
        _ = self._starts_and_leads

    @functools.cached_property
    def _starts_and_leads(self) -> tuple[np.ndarray, int]:
        data = self.base_cfg.train_ds
        recording = data.held_out.recording
        starts = recording.sliding(data.held_out.starts, 1) + data.history - 1
        reach = recording.run_end(starts) - starts - 1
        starts = starts[reach >= (leads := min(self.leads, int(reach.max())))]
        return starts[stratified(min(self.num_examples, len(starts)), len(starts))], leads

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        model = self.base_cfg.model.trained(self.params(state, step))
        frames, (starts, leads) = self.base_cfg.train_ds.held_out_frames, self._starts_and_leads
        starts = np.array([s for s in starts if not np.isnan(frames.read(np.array(s))).all()])
        if not len(starts):
            raise UserError(f"The held-out frames of {frames.name} are all NaN. Hold out more.")
        job = RollOut(
            model,
            frames,
            starts,
            leads,
            self.members,
            self.seed,
            model.sampler(),
            None,
            self.batch_size,
        )
        forecasts = job.forecasts(scores := job.new_scores())
        first = next(forecasts)
        for _ in forecasts:
            pass
        return Result(_scalars(scores), _picture(job, scores, first))


def _scalars(scores: EnsembleScores) -> dict[str, float]:
    whole, each = scores.by_lead(), [scores.by_lead(n) for n in range(len(scores.ranks))]
    errors = [(np.nanmean(s["crps"]), np.nanmean(s["persistence_mae"])) for s in each]
    scalars = {"relative_crps": np.mean([crps / naive for crps, naive in errors if naive > 0])}
    scalars |= {name: np.nanmean(values) for name, values in whole.items()}
    for name, values in whole.items():
        scalars |= {f"{name}_at_{lead}": value for lead, value in enumerate(values, 1)}
    return {name: float(value) for name, value in scalars.items()}


def _picture(job: RollOut, scores: EnsembleScores, forecast: np.ndarray) -> np.ndarray:
    """Each of the first variables gets a row of scores, above a row of maps of one forecast."""
    kind, count = job.kind, min(len(scores.ranks), _MOST_PLOTTED)
    truth, leads = job.frames.following(int(job.starts[0]), job.leads), np.arange(1, job.leads + 1)
    step = kind.step and f" (steps of {times.in_words(kind.step, in_seconds=kind.in_seconds)})"
    figure = plots.figure(12, 5.6 * count, layout="constrained")
    for channel, part in enumerate(figure.subfigures(count, squeeze=False).flat):
        name, units = (each[channel] if each else "" for each in (kind.channel_names, kind.units))
        part.suptitle(plots.as_text(f"{name or f'channel {channel}'}{f' ({units})' * bool(units)}"))
        (errors, ratio, ranks), maps = part.subplots(2, 3)
        found = scores.by_lead(channel)
        titles = {"crps": "CRPS", "rmse": "RMSE of the mean", "persistence_mae": "persistence"}
        for key, title in titles.items():
            errors.plot(leads, found[key], "o-", label=title, markersize=3)
        errors.legend(frameon=False, fontsize=8)
        errors.set(title="error", xlabel=f"lead{step or ''}", ylim=0)
        ratio.plot(leads, found["spread_skill"], "o-", markersize=3)
        ratio.axhline(1, color="grey", linewidth=1)
        highest = np.nanmax([1.4, *found["spread_skill"][np.isfinite(found["spread_skill"])]])
        ratio.set(title="spread over skill", xlabel=f"lead{step or ''}", ylim=(0, 1.1 * highest))
        ranks.bar(
            range(job.members + 1), scores.ranks[channel] / (scores.ranks[channel].sum() or 1)
        )
        ranks.axhline(1 / (job.members + 1), color="grey", linewidth=1)
        ranks.set(title="rank histogram", xlabel="members below the truth")
        for axes in errors, ratio, ranks:
            axes.locator_params(axis="x", integer=True)

        members = forecast[..., channel]
        fields = [truth[..., channel], members.mean(axis=0), members.std(axis=0, ddof=1)]
        if len(kind.sides) == 2:
            fields, when = [field[-1] for field in fields], f" at lead {job.leads}"
            dims = kind.dims or ("", "")
            down, across = (
                c or range(n) for c, n in zip(kind.coordinates, kind.sides, strict=True)
            )
        else:
            dims, when = ("lead", *(kind.dims or [""])), ""
            down, across = tuple(leads), kind.coordinates[0] or range(kind.sides[0])
        if len(kind.sides) == 2 and dims[0].lower().startswith("lon"):
            fields, dims, down, across = [f.T for f in fields], dims[::-1], across, down
        known = np.ma.masked_invalid(fields[:2])
        shared = {"vmin": known.min(), "vmax": known.max()} if known.count() else {}
        looks = shared, shared, {"vmin": 0, "cmap": "magma"}
        for axes, title, field, look in zip(
            maps, ("truth", "mean", "spread"), fields, looks, strict=True
        ):
            part.colorbar(
                axes.pcolormesh(
                    _in_order(across), _in_order(down), field, shading="nearest", **look
                )
            )
            axes.set(
                title=title + when, xlabel=plots.as_text(dims[1]), ylabel=plots.as_text(dims[0])
            )
    return plots.rendered(figure)


def _in_order(coordinate: Sequence[float]) -> np.ndarray:
    """Longitudes may run from 350 to 10."""
    is_sorted = len(set(np.sign(np.diff(coordinate)).tolist())) < 2
    return np.asarray(coordinate) if is_sorted else np.unwrap(coordinate, period=360)

"""Scores samples against a reference. `diffuse score` and the evaluators both come here."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from diffuse import kinds
from diffuse.data import Dataset, open_dataset
from diffuse.data.dataset import digest
from diffuse.errors import UserError
from diffuse.pretrained.features.extractors import Extractor, Provenance, frechet_name
from diffuse.scores import ngrams, requirements, spectra, two_sample
from diffuse.scores.extraction import ImageStream, Values, choose, extract, fitted, with_gaps
from diffuse.scores.frechet import Frechet, Moments, MomentStream
from diffuse.scores.manifolds import kernel_distance, manifold_scores
from diffuse.scores.reference import Reference, floor_examples, floor_sides, real_statistics
from diffuse.scores.requirements import FROM_ROWS, MANIFOLD, SIGLIP
from diffuse.scores.statistics import Statistics, cached_numbers
from diffuse.utils.progress import Progress
from diffuse.utils.trees import Json

_OF_ROWS = {"sliced_wasserstein": two_sample.sliced_wasserstein, "c2st": two_sample.c2st}
OF_VALUES = (*spectra.METRICS, *_OF_ROWS, *ngrams.METRICS)
"""These read the examples themselves, and no extractor's features."""
OF_EXAMPLES = (*requirements.METRICS, *OF_VALUES)
METRICS = (*OF_EXAMPLES, SIGLIP)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of a comparison.

    Attributes:
        values: Each metric by its name in the request, with `fd_spread` and `sfid_spread`.
            `fd_real` and the like are what real images score in the samples' place.
        counts: `real_count` and `fake_count` where known, `k` where used, and `real_rows` or
            `fake_rows` where KID and the neighbour scores saw fewer images than the moments.
        provenance: What made the features, if either side says.
        warnings: Sentences for the user.
        notes: The reference's `split`, and as `floor`, which real images stood in for the samples.
        plot: Draws what the scores compared, as uint8 RGB.
    """

    values: dict[str, float]
    counts: dict[str, int]
    provenance: Provenance | None
    warnings: tuple[str, ...]
    notes: dict[str, str]
    plot: Callable[[], np.ndarray] | None = dataclasses.field(default=None, compare=False)

    @property
    def features(self) -> str:
        if self.provenance:
            return self.provenance.name
        return "unrecorded" if self.values.keys() & set(requirements.METRICS) else "values"

    @property
    def scalars(self) -> dict[str, float]:
        """Values and counts, with each Fréchet distance named by its features."""
        return {self.name_of(key): value for key, value in self.values.items()} | self.counts

    def joined(self, other: "Comparison") -> "Comparison":
        """Returns the scores of both. The provenance is `other`'s, if it has one."""
        return Comparison(
            self.values | other.values,
            self.counts | other.counts,
            other.provenance or self.provenance,
            self.warnings + other.warnings,
            self.notes | other.notes,
            self.plot or other.plot,
        )

    def name_of(self, key: str) -> str:
        metric, mark, suffix = key.partition("_")
        frechet = frechet_name(self.provenance)
        names = {"fd": frechet, "sfid": "sfid" if frechet == "fid" else f"{frechet}_spatial"}
        return names.get(metric, metric) + mark + suffix

    def to_json(self) -> Json:
        record: Json = {**self.values, "features": self.features, **self.counts, **self.notes}
        if "fd" in self.values:
            record["fd_name"] = self.name_of("fd")
        if made := self.provenance:
            record |= {"preprocessing": made.preprocessing, "weights_sha256": made.weights_sha256}
            if made.scale:
                record |= {"channel_mean": made.scale.mean, "channel_std": made.scale.std}
        return record | {"warnings": list(self.warnings)}

    def __str__(self) -> str:
        lines = []
        for metric in (key for key in self.values if not key.endswith(("_real", "_spread"))):
            for key in (key for key in (metric, f"{metric}_real") if key in self.values):
                spread = self.values.get(f"{key}_spread")
                margin = "" if spread is None else f" ± {spread:.2g}"
                lines.append(f"{self.name_of(key)}: {self.values[key]:.6g}{margin}")
        lines.append(f"features: {self.provenance or self.features}")
        lines += [f"{name}: {value}" for name, value in (self.counts | self.notes).items()]
        return "\n".join(lines)


def score(
    reference: Reference,
    fake: ImageStream | Statistics,
    extractor: Extractor | None,
    *,
    metrics: Sequence[str] = ("fd",),
    k: int = 3,
) -> Comparison:
    """Scores `fake` by its features. Whatever can be refused is, before the first sample is made.

    Args:
        fake: The samples, or their statistics.
        extractor: It may be `None` when both sides are statistics.
        metrics: Names from `requirements.METRICS`.
        k: The neighbour that sets the radii of precision, recall, density and coverage.
    """
    requirements.check_request(metrics, k)
    real = reference.images
    saved = [side for side in (real, fake) if isinstance(side, Statistics)]
    provenance = next((side.provenance for side in saved if side.provenance), None)
    if extractor is not None:
        extractor = fitted(extractor, real, fake)
        provenance = extractor.provenance
    warnings = []
    for side in saved:
        warnings += requirements.check_provenance(side, provenance) if provenance else []
        requirements.check_saved(side, metrics, is_fake=side is fake)
    if isinstance(fake, ImageStream):
        requirements.check_extractor(extractor, metrics)
        requirements.check_neighbours(fake.count, metrics, k)

    needs_rows = any(name in FROM_ROWS for name in metrics)
    if not isinstance(real, Statistics):
        usable = requirements.check_extractor(extractor, [name for name in metrics if name != "is"])
        real = real_statistics(real, usable, reference.count, reference.seed)
    if needs_rows:
        real = _with_rows(real, extractor, metrics, k)
    if isinstance(fake, ImageStream):
        assert extractor is not None
        checked = ImageStream(_matching(fake, real, extractor), fake.count)
        keep = fake.count if needs_rows else 0
        fake = extract(checked, extractor, "samples", keep=keep, spatial="sfid" in metrics)
    else:
        requirements.check_shapes(real, fake.image_size, len(fake.pooled.mean))
        fake = _with_rows(fake, extractor, metrics, k) if needs_rows else fake

    values = _values(real, fake, metrics, k)
    if values.get("kid", 0) < 0:
        warnings.append(f"KID's unbiased estimate is {values['kid']:.3g}, and is reported as 0.")
        values["kid"] = 0.0
    floor, note = _floor(reference, real, fake, extractor, metrics, k)
    warnings += requirements.sample_size_warnings(real, fake, metrics)
    counts = _counts("real", real, needs_rows) | _counts("fake", fake, needs_rows)
    counts |= {"k": k} if set(MANIFOLD) & set(metrics) else {}
    notes = {"split": reference.split, "floor": note}
    if provenance and provenance.scale:
        notes["floats"] = "each channel is standardised by the real side's mean and std"
    return Comparison(values | floor, counts, provenance, tuple(warnings), notes)


def score_examples(
    reference: Reference,
    fake: Callable[[], ImageStream | Statistics],
    extractor: Extractor | None,
    metrics: Sequence[str],
    k: int = 3,
) -> list[Comparison]:
    """Gives those of `OF_EXAMPLES`. `fake` is called for the values, and again for the features."""
    parts = []
    if isinstance(reference.images, Dataset):
        ngrams.check_suits(reference.images.info.kind, metrics)
    if names := [name for name in metrics if name in OF_VALUES]:
        parts.append(score_values(reference, fake(), names))
    if names := [name for name in metrics if name in requirements.METRICS]:
        parts.append(score(reference, fake(), extractor, metrics=names, k=k))
    return parts


def score_values(
    reference: Reference, fake: ImageStream | Statistics, metrics: Sequence[str]
) -> Comparison:
    """Gives some of `OF_VALUES`, each beside what real examples score."""
    whole = reference.images
    if isinstance(whole, Statistics) or isinstance(fake, Statistics):
        raise UserError(
            f"Statistics and features do not hold what is needed for {', '.join(metrics)}. Give "
            "the images themselves, or leave that out of the metrics. If the rows of a .npy are "
            "examples, add --kind=points."
        )
    if "spectrum_error" in metrics:
        spectra.check_has_spectrum(whole.info.image_shape, "spectrum_error")
    used = whole.subset(choose(len(whole), reference.count, reference.seed))
    if not whole.info.floats and not isinstance(whole.info.kind, kinds.Image):
        whole = used  # No model needed the scale of its bytes, and to decode all clips is slow.
    values, plot = _of_values(whole, used, fake, metrics)
    fewest = two_sample.FEWEST_ROWS if _OF_ROWS.keys() & set(metrics) else 1
    sides, note = floor_examples(reference, used, fake.count, fewest)
    if sides:
        floor, _ = _of_values(whole, sides[0], ImageStream.of(sides[1]), metrics)
        values |= {f"{name}_real": value for name, value in floor.items()}
    warnings = []
    if "c2st" in metrics and (least := min(len(used), fake.count)) < 500:
        warnings.append(f"With {least} examples, c2st varies by about {0.45 / least**0.5:.2f}.")
    counts = {"real_count": len(used), "fake_count": fake.count}
    notes = {"split": reference.split, "floor": note}
    return Comparison(values, counts, None, tuple(warnings), notes, plot)


def _of_values(
    whole: Dataset, real: Dataset, fake: ImageStream, metrics: Sequence[str]
) -> tuple[dict[str, float], Callable[[], np.ndarray] | None]:
    """`whole` gives the scale of each channel."""
    kind, found, plot = whole.info.kind, dict[str, float](), None
    batches: Iterable[np.ndarray] = _alike(fake, whole)
    if of_rows := [name for name in metrics if name in _OF_ROWS]:
        batches, extractor = list(batches), fitted(Values(), whole)
        assert isinstance(extractor, Values)
        sides = ImageStream.of(real).batches, batches
        x, y = (np.concatenate([with_gaps(extractor, batch) for batch in side]) for side in sides)
        found |= {name: _OF_ROWS[name](x, y) for name in of_rows}
    if of_runs := [name for name in metrics if name in ngrams.METRICS]:
        found |= ngrams.errors(ImageStream.of(real).batches, batches, of_runs)
    if set(spectra.METRICS) & set(metrics):
        pair = spectra.summaries(
            lambda: ImageStream.of(real).batches, batches, spectra.scale_of(whole)
        )
        found |= {name: float(e.mean()) for name, e in spectra.errors(*pair, kind.axes).items()}
        if len(pair[0].power):
            plot = functools.partial(spectra.picture, *pair, kind.axes, kind.channel_names)
    return {key: found[key] for name in metrics for key in found if key.startswith(name)}, plot


def _alike(samples: ImageStream, real: Dataset) -> Iterator[np.ndarray]:
    for batch in samples.batches:
        if batch.shape[1:] != real.info.image_shape:
            raise UserError(
                f"{real.info.name} has examples of {real.info.image_shape}, and the samples are "
                f"{batch.shape[1:]}. Use the same size and channels for both."
            )
        yield batch


def _floor(
    reference: Reference,
    real: Statistics,
    fake: Statistics,
    extractor: Extractor | None,
    metrics: Sequence[str],
    k: int,
) -> tuple[dict[str, float], str]:
    """Returns what real examples score in the samples' place, and words for which they were."""
    if fake.pooled.count is None:
        return {}, "none, since the number of samples is not recorded"
    fewest = k + 1 if set(MANIFOLD) & set(metrics) else 2
    sides, note = floor_sides(reference, real, extractor, fake.pooled.count, fewest)
    if sides is None:
        return {}, note
    against, stand_ins = sides
    needed = {"sfid": stand_ins.spatial, "is": stand_ins.inception_score}
    lacking = [name for name, part in needed.items() if name in metrics and part is None]
    names = [name for name in dict.fromkeys(metrics) if name not in lacking]

    def compute() -> list[float]:
        values = _values(against, stand_ins, names, k)
        return [max(values[name], 0.0) for name in names]

    found = cached_numbers(digest(*(side.fingerprint for side in sides), names, k), compute)
    note += f"; none for {' or '.join(lacking)}" if lacking else ""
    return {f"{name}_real": value for name, value in zip(names, found, strict=True)}, note


def _values(real: Statistics, fake: Statistics, metrics: Sequence[str], k: int) -> dict[str, float]:
    """Returns the metrics in the order given, each followed by any spread."""
    found: dict[str, float] = {}
    if "fd" in metrics:
        # A file keeps no parts to resample, but they can be made again if it has every row.
        moments, rows = fake.pooled, fake.features
        if not moments.parts and rows is not None and len(rows) == moments.count:
            moments = MomentStream.over(rows)
        found |= _frechet("fd", real.pooled, moments)
    if "sfid" in metrics and real.spatial and fake.spatial:
        found |= _frechet("sfid", real.spatial, fake.spatial)
    if fake.inception_score is not None:
        found["is"] = fake.inception_score
    if real.features is not None and fake.features is not None:
        if "kid" in metrics:
            found["kid"] = kernel_distance(real.features, fake.features)
        if set(MANIFOLD) & set(metrics):
            with Progress("Nearest neighbours", len(real.features) + 2 * len(fake.features)) as bar:
                found |= manifold_scores(real.features, fake.features, k, on_progress=bar.update)
    return {key: found[key] for name in metrics for key in (name, f"{name}_spread") if key in found}


def _frechet(name: str, real: Moments, fake: Moments) -> dict[str, float]:
    frechet = Frechet(real)
    spread = frechet.spread(fake)
    return {name: frechet.distance(fake)} | ({} if spread is None else {f"{name}_spread": spread})


def _counts(name: str, side: Statistics, used_rows: bool) -> dict[str, int]:
    counts = {} if side.pooled.count is None else {f"{name}_count": side.pooled.count}
    if used_rows and side.features is not None and len(side.features) != side.pooled.count:
        counts[f"{name}_rows"] = len(side.features)
    return counts


def _matching(samples: ImageStream, real: Statistics, extractor: Extractor) -> Iterator[np.ndarray]:
    """Passes the samples on, and refuses a mismatch at the first batch, not after the last."""
    for batch in samples.batches:
        requirements.check_shapes(real, batch.shape[1:-1], extractor.width(batch.shape[-1]))
        yield batch


def _with_rows(
    side: Statistics, extractor: Extractor | None, metrics: Sequence[str], k: int
) -> Statistics:
    """Adds the features of an ADM reference batch's images. Its moments are never recomputed."""
    rows = side.features
    if rows is None and side.images_file and extractor:
        rows = real_statistics(open_dataset(side.images_file), extractor).features
    if rows is None:
        raise UserError(f"{side.origin} holds images. Name the features to take from them.")
    requirements.check_neighbours(len(rows), metrics, k)
    return dataclasses.replace(side, features=rows)

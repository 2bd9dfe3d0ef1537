"""Compares samples with real images. `diffuse score` and the evaluators both come here."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from diffuse.data.dataset import digest
from diffuse.errors import UserError
from diffuse.pretrained.extractors import Extractor, Provenance, frechet_name
from diffuse.scores import cache, comparability, floor, spectra
from diffuse.scores.extraction import ImageStream, extract
from diffuse.scores.frechet import Frechet
from diffuse.scores.kernel import kernel_distance
from diffuse.scores.manifolds import manifold_scores
from diffuse.scores.moments import Moments, MomentStream
from diffuse.scores.reference import Reference, real_statistics, with_features
from diffuse.scores.requirements import (
    FROM_ROWS,
    MANIFOLD,
    METRICS,
    SIGLIP,
    check_extractor,
    check_neighbours,
    check_request,
    check_saved,
)
from diffuse.scores.statistics import Statistics
from diffuse.utils.progress import Progress

_SHOWN = (*METRICS, *spectra.METRICS, SIGLIP, f"{SIGLIP}_shuffled")


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of a comparison.

    Attributes:
        values: Each metric by the name that asked for it, with `fd_spread` and `sfid_spread`.
            `fd_real` and the like are what real images score in the samples' place.
        counts: `real_count` and `fake_count` where known, `k` where used, and `real_rows` or
            `fake_rows` where KID and the neighbour scores saw fewer images than the moments.
        provenance: What made the features, if either side says.
        warnings: Sentences for the user.
        notes: The reference's `split`, and as `floor`, which real images stood in for the samples.
    """

    values: dict[str, float]
    counts: dict[str, int]
    provenance: Provenance | None
    warnings: tuple[str, ...]
    notes: dict[str, str]

    @property
    def features(self) -> str:
        return self.provenance.name if self.provenance else "unrecorded"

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
        )

    def name_of(self, key: str) -> str:
        metric, mark, suffix = key.partition("_")
        frechet = frechet_name(self.provenance)
        names = {"fd": frechet, "sfid": "sfid" if frechet == "fid" else f"{frechet}_spatial"}
        return names.get(metric, metric) + mark + suffix

    def __str__(self) -> str:
        lines = []
        for metric in (key for key in self.values if key in _SHOWN):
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
    """Scores `fake`. Whatever can be refused is, before the first sample is drawn.

    Args:
        fake: The samples, or their statistics.
        extractor: It may be `None` when neither side is images.
        metrics: Names from `METRICS`.
        k: The neighbour that sets the radii of precision, recall, density and coverage.
    """
    check_request(metrics, k)
    real = reference.images
    saved = [side for side in (real, fake) if isinstance(side, Statistics)]
    provenance = next((side.provenance for side in saved if side.provenance), None)
    if extractor is not None:
        extractor = comparability.follow_convention(extractor, saved)
        extractor = comparability.follow_scale(extractor, real)
        provenance = extractor.provenance
    warnings = []
    for side in saved:
        warnings += comparability.check_provenance(side, provenance) if provenance else []
        check_saved(side, metrics, is_fake=side is fake)
    if isinstance(fake, ImageStream):
        check_extractor(extractor, metrics)
        check_neighbours(fake.count, metrics, k)

    needs_rows = any(name in FROM_ROWS for name in metrics)
    if not isinstance(real, Statistics):
        usable = check_extractor(extractor, [name for name in metrics if name != "is"])
        real = real_statistics(real, usable, reference.count, reference.seed)
    if needs_rows:
        real = _with_rows(real, extractor, metrics, k)
    if isinstance(fake, ImageStream):
        assert extractor is not None
        checked = ImageStream(_matching(fake, real, extractor), fake.count)
        keep = fake.count if needs_rows else 0
        fake = extract(checked, extractor, "samples", keep=keep, spatial="sfid" in metrics)
    elif needs_rows:
        fake = _with_rows(fake, extractor, metrics, k)
    comparability.check_image_size(real, fake.image_size)
    comparability.check_width(real, len(fake.pooled.mean))

    values = _values(real, fake, metrics, k)
    if values.get("kid", 0) < 0:
        warnings.append(f"KID's unbiased estimate is {values['kid']:.3g}, and is reported as 0.")
        values["kid"] = 0.0
    of_real, note = _real_values(reference, real, fake, extractor, metrics, k)
    width = len(real.pooled.mean) if {"fd", "sfid"} & set(metrics) else None
    warnings += comparability.sample_size_warnings([real.pooled.count, fake.pooled.count], width)
    counts = _counts("real", real, needs_rows) | _counts("fake", fake, needs_rows)
    counts |= {"k": k} if set(MANIFOLD) & set(metrics) else {}
    notes = {"split": reference.split, "floor": note}
    if provenance and provenance.scale:
        notes["floats"] = "each channel is standardised by the real side's mean and std"
    return Comparison(values | of_real, counts, provenance, tuple(warnings), notes)


def score_values(
    reference: Reference, fake: ImageStream | Statistics, metrics: Sequence[str]
) -> Comparison:
    """Gives some of `spectra.METRICS`, which read the images' values and no features."""
    images = reference.images
    if isinstance(images, Statistics) or isinstance(fake, Statistics):
        raise UserError(
            f"Statistics and features do not hold what is needed for {', '.join(metrics)}. Give "
            "the images themselves, or leave that out of the metrics."
        )
    real, scale = ImageStream.of(images, reference.count, reference.seed), spectra.scale_of(images)
    errors = spectra.errors(*(spectra.Summary.of(side.batches, scale) for side in (real, fake)))
    values = {name: float(errors[name].mean()) for name in metrics}
    counts = {"real_count": real.count, "fake_count": fake.count}
    return Comparison(values, counts, None, (), {"split": reference.split})


def _real_values(
    reference: Reference,
    real: Statistics,
    fake: Statistics,
    extractor: Extractor | None,
    metrics: Sequence[str],
    k: int,
) -> tuple[dict[str, float], str]:
    """Returns what real images score in the samples' place, and words for which they were."""
    if fake.pooled.count is None:
        return {}, "none, since the number of samples is not recorded"
    fewest = k + 1 if set(MANIFOLD) & set(metrics) else 2
    sides, note = floor.find(reference, real, extractor, fake.pooled.count, fewest)
    if sides is None:
        return {}, note
    against, stand_ins = sides
    needed = {"sfid": stand_ins.spatial, "is": stand_ins.inception_score}
    lacking = [name for name, part in needed.items() if name in metrics and part is None]
    names = [name for name in dict.fromkeys(metrics) if name not in lacking]

    def compute() -> list[float]:
        values = _values(against, stand_ins, names, k)
        return [max(values[name], 0.0) for name in names]

    found = cache.cached_numbers(digest(*(side.fingerprint for side in sides), names, k), compute)
    note += f"; none for {' or '.join(lacking)}" if lacking else ""
    return {f"{name}_real": value for name, value in zip(names, found, strict=True)}, note


def _values(real: Statistics, fake: Statistics, metrics: Sequence[str], k: int) -> dict[str, float]:
    values: dict[str, float] = {}
    manifold: dict[str, float] = {}
    for name in dict.fromkeys(metrics):
        if name == "fd":
            values |= _frechet(name, real.pooled, _resamplable(fake))
        elif name == "sfid":
            assert real.spatial and fake.spatial
            values |= _frechet(name, real.spatial, fake.spatial)
        elif name == "is":
            assert fake.inception_score is not None
            values[name] = fake.inception_score
        else:
            assert real.features is not None and fake.features is not None
            if name == "kid":
                values[name] = kernel_distance(real.features, fake.features)
            else:
                manifold = manifold or _manifold(real.features, fake.features, k)
                values[name] = manifold[name]
    return values


def _frechet(name: str, real: Moments, fake: Moments) -> dict[str, float]:
    frechet = Frechet(real)
    spread = frechet.spread(fake)
    return {name: frechet.distance(fake)} | ({} if spread is None else {f"{name}_spread": spread})


def _resamplable(side: Statistics) -> Moments:
    """A file keeps no parts, but they can be made again if it has every row."""
    if (
        not side.pooled.parts
        and side.features is not None
        and len(side.features) == side.pooled.count
    ):
        return MomentStream.over(side.features)
    return side.pooled


def _manifold(real: np.ndarray, fake: np.ndarray, k: int) -> dict[str, float]:
    with Progress("Nearest neighbours", len(real) + 2 * len(fake)) as progress:
        return manifold_scores(real, fake, k, on_progress=progress.update)


def _counts(name: str, side: Statistics, used_rows: bool) -> dict[str, int]:
    counts = {} if side.pooled.count is None else {f"{name}_count": side.pooled.count}
    if used_rows and side.features is not None and len(side.features) != side.pooled.count:
        counts[f"{name}_rows"] = len(side.features)
    return counts


def _matching(samples: ImageStream, real: Statistics, extractor: Extractor) -> Iterator[np.ndarray]:
    """Passes the samples on, and refuses a mismatch at the first batch, not after the last."""
    for index, batch in enumerate(samples.batches):
        if index == 0 and batch.ndim == 4:
            comparability.check_image_size(real, batch.shape[1:3])
            comparability.check_width(real, extractor.width(batch.shape[-1]))
        yield batch


def _with_rows(
    side: Statistics, extractor: Extractor | None, metrics: Sequence[str], k: int
) -> Statistics:
    side = with_features(side, extractor)
    if side.features is None:
        raise UserError(f"{side.origin} holds images. Name the features to take from them.")
    check_neighbours(len(side.features), metrics, k)
    return side

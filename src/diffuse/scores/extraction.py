"""Chooses a feature extractor, runs it over a stream of examples, and keeps what scores need."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from diffuse.data import Dataset
from diffuse.errors import UserError
from diffuse.pictures import Scale
from diffuse.pretrained import resizing
from diffuse.pretrained.features import extractors
from diffuse.pretrained.features.extractors import Extractor, Inception, PixelFeatures, Provenance
from diffuse.scores import gaps
from diffuse.scores.frechet import PARTS, MomentStream, random_groups
from diffuse.scores.spectra import scale_of
from diffuse.scores.statistics import Statistics
from diffuse.utils.progress import Progress

Side = Dataset | Statistics
_BATCH_PER_DEVICE, _READ_AT_ONCE = 64, 256
_MOST_VALUES = 1024


@dataclasses.dataclass(frozen=True)
class ImageStream:
    """Exactly `count` examples of any kind, from batches of any sizes. A surplus is left unread."""

    batches: Iterable[np.ndarray]
    count: int

    @classmethod
    def of(cls, dataset: Dataset, count: int | None = None, seed: int = 0) -> "ImageStream":
        """Reads a data set, or a seeded choice of at most `count` of its examples."""
        check_has_pixels(dataset)
        if count is not None and count < 1:
            raise UserError(f"A count of images must be positive, not {count}.")
        indices = choose(len(dataset), count, seed)
        groups = np.split(indices, range(_READ_AT_ONCE, len(indices), _READ_AT_ONCE))
        return cls((dataset.read(rows, fields=["image"])["image"] for rows in groups), len(indices))

    def rebatched(self, size: int, *, floats: bool) -> Iterator[np.ndarray]:
        """Yields batches of `size`, then the remainder, and stops at exactly the count."""
        waiting, missing = None, self.count
        dtype = "float32" if floats else "uint8"
        for given in self.batches:
            batch = np.asarray(given)[:missing]
            if batch.dtype != dtype:
                fix = "Give float32" if floats else "Quantise them with diffuse.pixels.to_bytes"
                raise UserError(
                    f"The real side was read as {dtype}, and the samples are {batch.dtype}. {fix}."
                )
            missing -= len(batch)
            waiting = batch if waiting is None else np.concatenate([waiting, batch])
            while len(waiting) >= (size if missing else 1):
                yield waiting[:size]
                waiting = waiting[size:]
            if not missing:
                return
        raise UserError(f"{self.count} samples were expected, and {missing} of them never came.")


def choose(total: int, count: int | None, seed: int = 0) -> np.ndarray:
    """Returns at most `count` seeded positions below `total`, in order."""
    return np.sort(np.random.default_rng(seed).permutation(total)[:count])


def check_has_pixels(dataset: Dataset) -> None:
    if "image" not in dataset.info.fields:
        raise UserError(
            f"{dataset.info.name} holds latents and no pixels, so samples cannot be compared with "
            "it. Give the original images as the reference, or prepare it with --keep_pixels. "
            "Scores can also use statistics from `diffuse score --save`."
        )


@dataclasses.dataclass(frozen=True)
class Values:
    """Features for examples of any rank: their values, averaged down to at most 1,024.

    Attributes:
        size: An example's shape without its channels.
        scale: Standardises each channel of floats. Bytes are scaled to [0, 1].
    """

    size: tuple[int, ...] = ()
    scale: Scale | None = None
    outputs = ("pooled",)

    @property
    def provenance(self) -> Provenance:
        sides = self._sides(len(self.scale.mean) if self.scale else 1)
        resize = "no" if sides == self.size else f"area-{'x'.join(map(str, sides))}"
        return Provenance("values", "values", "", resize, self.scale)

    def width(self, channels: int) -> int:
        return math.prod(self._sides(channels)) * channels

    def __call__(self, images: np.ndarray) -> dict[str, np.ndarray]:
        x = self.scale.standardised(images) if self.scale else images / 255
        for axis, side in enumerate(self._sides(x.shape[-1]), 1):
            if side != x.shape[axis]:
                x = (x.swapaxes(axis, -1) @ resizing.area(x.shape[axis], side).T).swapaxes(axis, -1)
        return {"pooled": x.reshape(len(x), -1).astype(np.float32)}

    def _sides(self, channels: int) -> tuple[int, ...]:
        """Halves the longest axis until the values are few enough."""
        sides = list(self.size)
        while math.prod(sides) > max(_MOST_VALUES // channels, 1):
            sides[sides.index(max(sides))] = math.ceil(max(sides) / 2)
        return tuple(sides)


def with_gaps(extractor: PixelFeatures | Values, examples: np.ndarray) -> np.ndarray:
    """Returns a row of features for each, with NaN where half or more of the values are missing."""
    rows = extractor(_filled(examples, extractor))["pooled"]
    if not (missing := np.isnan(examples)).any():
        return rows
    fractions = dataclasses.replace(extractor, scale=None)(np.uint8(255) * missing)["pooled"]
    return np.where(fractions < 0.5, rows, np.nan)


def _filled(examples: np.ndarray, extractor: Extractor) -> np.ndarray:
    scale = extractor.provenance.scale
    return gaps.filled(examples, scale.mean) if scale else examples


def open_features(spec: str) -> Extractor:
    return Values() if spec == "values" else extractors.open_extractor(spec)


def fitted(extractor: Extractor, real: Side, *others: object) -> Extractor:
    """Gives an extractor the real side's size and channel statistics, where it needs them.

    Inception takes the resize of any saved statistics, unless the user chose one.
    """
    saved = [side for side in (real, *others) if isinstance(side, Statistics)]
    if isinstance(extractor, Inception) and extractor.convention is None:
        extractor = dataclasses.replace(extractor, convention=_convention(saved))
    if isinstance(extractor, Values):
        size = real.info.image_shape[:-1] if isinstance(real, Dataset) else real.image_size
        extractor = dataclasses.replace(extractor, size=tuple(size or ()))
    if holds_floats(real):
        extractor = dataclasses.replace(check_reads_floats(extractor), scale=float_scale(real))
    return extractor


def _convention(saved: Sequence[Statistics]) -> str | None:
    for side in saved:
        made = side.provenance
        if found := made.preprocessing if made and made.name == "inception" else side.convention:
            return found
    return None


def holds_floats(side: Side | None) -> bool:
    if isinstance(side, Dataset):
        return side.info.floats
    return bool(side and side.provenance and side.provenance.scale)


def float_scale(side: Side) -> Scale:
    if isinstance(side, Dataset):
        return scale_of(side)
    assert side.provenance and side.provenance.scale
    return side.provenance.scale


def check_reads_floats(extractor: Extractor) -> PixelFeatures | Values:
    if not isinstance(extractor, PixelFeatures | Values):
        raise UserError(
            "Inception and DINOv2 read 8-bit pictures, and this is float data. Use the features "
            "`pixels` or `pixels@SIDE` (--features, or aux.features in a config)."
        )
    return extractor


def extract(
    samples: ImageStream,
    extractor: Extractor,
    title: str,
    *,
    keep: int,
    spatial: bool = True,
    parts: int = PARTS,
) -> Statistics:
    """Returns the statistics of `samples`.

    Args:
        title: What the progress display and messages call them.
        keep: How many rows of features to keep, chosen at random. The rest take no memory.
        spatial: Whether to accumulate sFID's features, if the extractor has them.
        parts: How many parts the moments keep for resampling.
    """
    count = samples.count
    if count < 2:
        raise UserError(f"Scores need at least 2 {title}, and got {count}.")
    wanted = ["pooled", "spatial"] if spatial and "spatial" in extractor.outputs else ["pooled"]
    moments = {name: MomentStream(count, parts) for name in wanted}
    classes = InceptionScoreStream(count) if "logits" in extractor.outputs else None
    kept_positions, kept = choose(count, keep), None
    size, done = min(_BATCH_PER_DEVICE * jax.local_device_count(), count), 0
    with Progress(f"Features of {title}", count) as progress:
        for batch in samples.rebatched(size, floats=bool(extractor.provenance.scale)):
            whole = padded(_filled(batch, extractor), size)
            outputs = {name: x[: len(batch)] for name, x in extractor(whole).items()}
            if not all(np.isfinite(rows).all() for rows in outputs.values()):
                raise UserError(f"{extractor.provenance} gave NaN features. Check its weights.")
            for name, stream in moments.items():
                stream.add(outputs[name])
            if classes:
                classes.add(outputs["logits"])
            if kept is None:
                kept = np.empty((len(kept_positions), outputs["pooled"].shape[1]), np.float32)
            here = slice(*np.searchsorted(kept_positions, [done, done + len(batch)]))
            kept[here] = outputs["pooled"][kept_positions[here] - done]
            done += len(batch)
            progress.update(done)
    return Statistics(
        moments["pooled"].result(),
        moments["spatial"].result() if "spatial" in moments else None,
        features=kept if keep else None,
        inception_score=classes.result() if classes else None,
        provenance=extractor.provenance,
        image_size=batch.shape[1:-1],
        origin=f"the {title}",
    )


def padded(batch: np.ndarray, size: int) -> np.ndarray:
    """Fills up the last batch, so that a network compiles only once."""
    return np.resize(batch, (size, *batch.shape[1:]))


class InceptionScoreStream:
    """exp(mean KL(p(y|x) ‖ p(y))) (arXiv 1606.03498), averaged over chunks of `count` rows."""

    def __init__(self, count: int, chunk_size: int = 5000) -> None:
        # Chunks are of equal size, since a small last one would pull the average down.
        self._chunks = random_groups(count, math.ceil(count / math.ceil(count / chunk_size)))
        self._sums: np.ndarray | float = 0.0
        self._done = 0

    def add(self, logits: np.ndarray) -> None:
        from scipy import special  # It is slow to load, and every trainer imports this file.

        probabilities = special.softmax(logits.astype(np.float64), axis=1)
        entropies = special.entr(probabilities).sum(axis=1)
        chunks = self._chunks[self._done : self._done + len(logits)]
        self._done += len(logits)
        self._sums += np.eye(self._chunks.max() + 1)[:, chunks] @ np.c_[entropies, probabilities]

    def result(self) -> float:
        from scipy import special

        # The mean divergence is the entropy of the mean less the mean of the entropies.
        means = self._sums / np.bincount(self._chunks)[:, None]
        return float(np.exp(special.entr(means[:, 1:]).sum(axis=1) - means[:, 0]).mean())

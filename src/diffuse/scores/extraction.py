"""Runs an extractor over a stream of images, and keeps only what the scores need."""

import dataclasses
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from diffuse.data import Dataset
from diffuse.errors import UserError
from diffuse.pretrained.extractors import Extractor
from diffuse.scores.inception_score import InceptionScoreStream
from diffuse.scores.moments import PARTS, MomentStream
from diffuse.scores.statistics import Statistics
from diffuse.utils.progress import Progress

_BATCH_PER_DEVICE = 64
_READ_AT_ONCE = 256


@dataclasses.dataclass(frozen=True)
class ImageStream:
    """Exactly `count` images, from NHWC batches of any sizes. A surplus is left unread."""

    batches: Iterable[np.ndarray]
    count: int

    @classmethod
    def of(cls, dataset: Dataset, count: int | None = None, seed: int = 0) -> "ImageStream":
        """Reads a data set, or a seeded choice of at most `count` of its images."""
        check_has_pixels(dataset)
        if count is not None and count < 1:
            raise UserError(f"A count of images must be positive, not {count}.")
        indices = choose(len(dataset), count, seed)
        groups = np.split(indices, range(_READ_AT_ONCE, len(indices), _READ_AT_ONCE))
        return cls((dataset.read(rows, fields=["image"])["image"] for rows in groups), len(indices))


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
        samples: The images.
        extractor: The network.
        title: What the progress display and messages call these images.
        keep: How many rows of features to keep, chosen at random. The rest take no memory.
        spatial: Whether to accumulate sFID's features, if the extractor has them.
        parts: How many parts the moments keep for resampling.
    """
    count = samples.count
    if count < 2:
        raise UserError(f"Scores need at least 2 {title}, and got {count}.")
    wanted = [name for name in ("pooled", "spatial") if name in extractor.outputs]
    moments = {name: MomentStream(count, parts) for name in wanted if spatial or name == "pooled"}
    classes = InceptionScoreStream(count) if "logits" in extractor.outputs else None
    kept_positions, kept = choose(count, keep), None
    size, done = min(_BATCH_PER_DEVICE * jax.local_device_count(), count), 0
    with Progress(f"Features of {title}", count) as progress:
        for images in rebatched(samples, size, floats=bool(extractor.provenance.scale)):
            # The last batch is padded, so that the network compiles only once.
            outputs = extractor(np.resize(images, (size, *images.shape[1:])))
            outputs = {name: rows[: len(images)] for name, rows in outputs.items()}
            if not all(np.isfinite(rows).all() for rows in outputs.values()):
                raise UserError(f"{extractor.provenance} gave NaN features. Check its weights.")
            for name, stream in moments.items():
                stream.add(outputs[name])
            if classes:
                classes.add(outputs["logits"])
            if kept is None:
                kept = np.empty((len(kept_positions), outputs["pooled"].shape[1]), np.float32)
            here = slice(*np.searchsorted(kept_positions, [done, done + len(images)]))
            kept[here] = outputs["pooled"][kept_positions[here] - done]
            done += len(images)
            progress.update(done)
    return Statistics(
        moments["pooled"].result(),
        moments["spatial"].result() if "spatial" in moments else None,
        features=kept if keep else None,
        inception_score=classes.result() if classes else None,
        provenance=extractor.provenance,
        image_size=images.shape[1:3],
        origin=f"the {title}",
    )


def rebatched(samples: ImageStream, size: int, *, floats: bool) -> Iterator[np.ndarray]:
    """Yields batches of `size`, then the remainder, and stops at exactly the count."""
    waiting, missing = None, samples.count
    for given in samples.batches:
        batch = np.asarray(given)[:missing]
        if batch.dtype != (np.float32 if floats else np.uint8) or batch.ndim != 4:
            raise UserError(
                f"The real side was read as {'float32' if floats else 'uint8'} NHWC images, and "
                f"these are {batch.dtype} {batch.shape}. "
                + ("Give float32." if floats else "Quantise them with diffuse.pixels.to_bytes.")
            )
        missing -= len(batch)
        waiting = batch if waiting is None else np.concatenate([waiting, batch])
        while len(waiting) >= (size if missing else 1):
            yield waiting[:size]
            waiting = waiting[size:]
        if not missing:
            return
    raise UserError(f"{samples.count} images were asked for, and {missing} of them never came.")

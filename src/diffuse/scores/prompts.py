"""How well images follow their captions: the cosine similarity of their SigLIP embeddings."""

import dataclasses
import hashlib
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Self

import jax
import numpy as np

from diffuse import kinds
from diffuse.data import Dataset, DatasetInfo
from diffuse.data.dataset import digest
from diffuse.errors import UserError
from diffuse.pretrained.features.siglip import Siglip
from diffuse.scores.extraction import ImageStream, choose, padded
from diffuse.scores.scoring import Comparison
from diffuse.scores.statistics import cached_numbers
from diffuse.utils.progress import Progress

_BATCH_PER_DEVICE = 16
_TOKENIZED_AT_ONCE = 1024
_FEWEST = 2


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Images, in uint8 NHWC batches, and a caption for each. A blank one leaves its image out.

    Attributes:
        fingerprint: Identifies the images, if their score may be cached.
    """

    batches: Iterable[np.ndarray]
    captions: Sequence[str]
    fingerprint: str | None = None

    @classmethod
    def of(
        cls, dataset: Dataset, captions: Sequence[str], count: int | None = None, seed: int = 0
    ) -> Self:
        """Takes a seeded choice of at most `count` of the images that have a caption."""
        rows = np.flatnonzero(_has_caption(captions))
        # Without a count the others stay, so that they are reported.
        rows = np.arange(len(dataset)) if count is None else rows[choose(len(rows), count, seed)]
        chosen = dataset.subset(rows)
        fingerprint = digest(chosen.info.fingerprint, chosen.info.image_shape)
        texts = [captions[row] for row in rows.tolist()]
        return cls(ImageStream.of(chosen).batches, texts, fingerprint)

    @property
    def count(self) -> int:
        return int(_has_caption(self.captions).sum())

    def captioned(self) -> Iterator[np.ndarray]:
        kept, done = _has_caption(self.captions), 0
        for batch in self.batches:
            yield batch[kept[done : done + len(batch)]]
            done += len(batch)


def first_captions(dataset: Dataset) -> list[str]:
    """Returns a caption for each image, which is blank where it has none."""
    if "text" not in dataset.info.fields:
        return [""] * len(dataset)
    texts = dataset.read(range(len(dataset)), fields=["text"])["text"]
    return [captions[0] if captions else "" for captions in texts]


def check_images(info: DatasetInfo) -> None:
    kinds.require_images(info.kind, "The siglip score")
    channels = info.image_shape[-1]
    if info.floats or channels not in (1, 3):
        found = "is float data" if info.floats else f"has {channels} channels"
        raise UserError(
            f"SigLIP reads 8-bit pictures in grey or colour, and {info.name} {found}. Leave out "
            "the siglip score."
        )


def score_prompts(real: Pairs | None, fake: Pairs, network: Siglip) -> Comparison:
    """Gives `siglip`, its standard error and `siglip_shuffled`, for samples and for real pairs."""
    if fake.count < _FEWEST:
        raise UserError(f"siglip needs {_FEWEST} samples with captions, and got {fake.count}.")
    values: dict[str, float] = {}
    counts: dict[str, int] = {}
    warnings: list[str] = []
    sides = [("fake", "samples", "", fake)]
    if real and real.count >= _FEWEST:
        sides.append(("real", "real images", "_real", real))
    else:
        warnings.append(
            f"There is no siglip_real, which needs {_FEWEST} real pictures with captions."
        )
    with tempfile.TemporaryFile() as file:
        table = _CaptionTable(network, file)
        for side, title, suffix, pairs in sides:
            mean, spread, shuffled, cut = _cached_summary(pairs, network, table, title)
            values |= {f"siglip{suffix}": mean, f"siglip{suffix}_spread": spread}
            if not math.isnan(shuffled):
                values[f"siglip_shuffled{suffix}"] = shuffled
            counts |= {f"{side}_pairs": pairs.count, f"{side}_captions_cut": int(cut)}
            if cut:
                warnings.append(
                    f"SigLIP reads {network.length} tokens, so it cut the captions of "
                    f"{cut:.0f} of the {pairs.count} {title}."
                )
            if blank := len(pairs.captions) - pairs.count:
                warnings.append(f"siglip leaves out {blank} of the {title}, which have no caption.")
    return Comparison(values, counts, network.provenance, tuple(warnings), {})


class _CaptionTable:
    """Embeds each distinct caption once. The vectors wait in a file, so memory stays flat."""

    def __init__(self, network: Siglip, file: IO[bytes]) -> None:
        self._network, self._file = network, file
        self._places: dict[bytes, int] = {}
        self._row_bytes = 0

    def add(self, captions: Sequence[str], size: int) -> tuple[np.ndarray, int]:
        """Returns each caption's place, and how many were cut. Equal tokens share a place."""
        places, cut, waiting = np.empty(len(captions), np.int64), 0, []
        with Progress("SigLIP of captions", len(captions), unit="captions") as progress:
            for start in range(0, len(captions), _TOKENIZED_AT_ONCE):
                tokens = self._network.tokenize(captions[start : start + _TOKENIZED_AT_ONCE])
                cut += int(tokens.is_cut.sum())
                for row, ids in enumerate(tokens.ids, start):
                    key = hashlib.blake2b(ids.tobytes(), digest_size=16).digest()
                    if key not in self._places:
                        self._places[key] = len(self._places)
                        waiting.append(ids)
                    places[row] = self._places[key]
                    if len(waiting) == size or (waiting and row == len(captions) - 1):
                        self._append(np.stack(waiting), size)
                        waiting = []
                        progress.update(row + 1)
        return places, cut

    def read(self, place: int) -> np.ndarray:
        self._file.seek(place * self._row_bytes)
        return np.frombuffer(self._file.read(self._row_bytes), np.float32)

    def _append(self, ids: np.ndarray, size: int) -> None:
        vectors = self._network.embed_tokens(padded(ids, size))[: len(ids)]
        self._row_bytes = vectors[0].nbytes
        self._file.seek(0, os.SEEK_END)
        self._file.write(vectors.tobytes())


def _cached_summary(pairs: Pairs, network: Siglip, table: _CaptionTable, title: str) -> list[float]:
    if pairs.fingerprint is None:
        return _summary(pairs, network, table, title)
    made = network.provenance
    key = digest(pairs.fingerprint, list(pairs.captions), made.weights_sha256, made.preprocessing)
    return cached_numbers(key, lambda: _summary(pairs, network, table, title))


def _summary(pairs: Pairs, network: Siglip, table: _CaptionTable, title: str) -> list[float]:
    """Returns the mean, its standard error, the shuffled mean or NaN, and the captions cut."""
    count = pairs.count
    size = min(_BATCH_PER_DEVICE * jax.local_device_count(), count)
    places, cut = table.add([caption for caption in pairs.captions if caption.strip()], size)
    cosines, totals, done = np.empty(count), np.zeros((2, 1)), 0
    with Progress(f"SigLIP of {title}", count) as progress:
        for batch in ImageStream(pairs.captioned(), count).rebatched(size, floats=False):
            rows, done = slice(done, done + len(batch)), done + len(batch)
            images = network.embed_images(padded(batch, size))[: len(batch)]
            both = np.array([images, [table.read(place) for place in places[rows]]], np.float64)
            cosines[rows], totals = both.prod(axis=0).sum(axis=-1), totals + both.sum(axis=1)
            progress.update(done)
    if not np.isfinite(cosines).all():
        raise UserError(f"{network.provenance} gave NaN embeddings. Check its weights.")
    # The sum over every image and every caption is the product of the two totals. Each image's
    # own caption is taken out of it as often as that caption occurs.
    repeats = np.bincount(places)[places]
    mismatched = count**2 - repeats.sum()
    shuffled = (totals[0] @ totals[1] - repeats @ cosines) / mismatched if mismatched else math.nan
    return [float(cosines.mean()), float(cosines.std(ddof=1)) / count**0.5, float(shuffled), cut]


def _has_caption(captions: Sequence[str]) -> np.ndarray:
    return np.array([bool(caption.strip()) for caption in captions], bool)

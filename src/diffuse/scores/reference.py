"""The real side of a comparison: its cached statistics, and real stand-ins for the samples."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from diffuse import kinds
from diffuse.data import Dataset, DatasetInfo, MissingSplitError, open_dataset
from diffuse.data.query import options_for
from diffuse.errors import UserError
from diffuse.pretrained.features.extractors import Extractor
from diffuse.scores.extraction import ImageStream, Side, choose, extract
from diffuse.scores.statistics import FORMAT_VERSION, Statistics, cached, read_statistics
from diffuse.utils.progress import warn

# The moments cover every image. The scores that need single rows get at most this many, so that
# memory stays flat on a set as large as ImageNet.
MOST_KEPT_FEATURES = 50_000


@dataclasses.dataclass(frozen=True)
class Reference:
    """What samples are compared with.

    Attributes:
        images: A data set, whose statistics are cached, or what `read_statistics` returned.
        split: The part of their source that they are. It is `all` if the source has only one.
        other_splits: The rest of that source by name, from which the floor may take examples.
        count: Limits a data set to this many examples.
        seed: Chooses those examples.
    """

    images: Side
    split: str = "all"
    other_splits: Mapping[str, Dataset] = dataclasses.field(default_factory=dict)
    count: int | None = None
    seed: int = 0

    @property
    def fingerprint(self) -> str:
        """Changes with the content of the examples or statistics."""
        images = self.images
        return images.info.fingerprint if isinstance(images, Dataset) else images.fingerprint

    def spare_examples(self) -> dict[str, Dataset]:
        """Returns the real examples that it leaves out, by name, with the most alike first."""
        images = self.images
        if not isinstance(images, Dataset):
            return {}
        unused = np.delete(np.arange(len(images)), choose(len(images), self.count, self.seed))
        others = {
            name: other
            for name, other in self.other_splits.items()
            if "image" in other.info.fields and other.info.fingerprint != images.info.fingerprint
        }
        return {"unused": images.subset(unused)} | others


def options_like(info: DatasetInfo) -> dict[str, Any]:
    """Returns the options of `open_dataset` that read other data in this one's shape."""
    kind, shape = info.kind, info.image_shape
    options = {name: value for name, value in options_for(kind, shape).items() if value is not None}
    options |= {"channels": shape[-1]} if isinstance(kind, kinds.Image | kinds.Video) else {}
    return options if isinstance(kind, kinds.Image) else options | {"kind": kind}


def open_side(spec: str, split: str = "train", **options: Any) -> Side:
    """Opens saved statistics or features, or else a data set. `options` go to `open_dataset`."""
    # A 2-D array holds features, unless each example is one row or it is a recording to cut.
    is_data = len(options.get("kind", kinds.Image()).axes) == 1 or options.get("length")
    return read_statistics(spec, features=not is_data) or open_dataset(spec, split=split, **options)


def open_reference(spec: str, split: str = "train", **options: Any) -> Reference:
    images = open_side(spec, split, **options)
    if isinstance(images, Statistics):
        return Reference(images, images.split or "unrecorded")
    name = "val" if split == "train" else "train"
    others = optional_split(name, lambda: open_dataset(spec, split=name, **options))
    return Reference(images, "all" if others is None and split == "train" else split, others or {})


def optional_split(name: str, opened: Callable[[], Dataset]) -> dict[str, Dataset] | None:
    """Returns None if there is no such split. A fault in it does not stop the samples' score."""
    try:
        return {name: opened()}
    except UserError as error:
        if isinstance(error, MissingSplitError) or isinstance(error.__cause__, MissingSplitError):
            return None
        warn(f"The score of real images cannot use the {name} split. {error}")
        return {}


def real_statistics(
    dataset: Dataset, extractor: Extractor, count: int | None = None, seed: int = 0
) -> Statistics:
    """Returns the statistics of a data set, or of a seeded `count` of its examples."""
    images, provenance = ImageStream.of(dataset, count, seed), extractor.provenance
    key = {
        "format_version": FORMAT_VERSION,
        "data": dataset.info.fingerprint,
        "shape": dataset.info.image_shape,
        "subset": [images.count, seed if images.count < len(dataset) else None],
        "weights": provenance.weights_sha256,
        "preprocessing": provenance.preprocessing,
    } | ({"scale": provenance.scale} if provenance.scale else {})
    arrays = cached(
        hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32],
        lambda: extract(
            images, extractor, "real images", keep=MOST_KEPT_FEATURES, parts=1
        ).to_arrays(),
        ("diffuse", "mu", "sigma", "features"),
    )
    # The same weights may have gone by another name when the entry was made.
    found = Statistics.from_arrays(arrays, "the real images")
    return dataclasses.replace(found, provenance=provenance)


def floor_sides(
    reference: Reference, used: Statistics, extractor: Extractor | None, count: int, fewest: int
) -> tuple[tuple[Statistics, Statistics] | None, str]:
    """Returns a reference, real stand-ins for `count` samples, and words for what they are.

    What they score is about a perfect model's. They are never among the examples that they are
    compared with, which would flatter them.

    Args:
        used: The statistics that the samples were compared with.
        fewest: The least number of examples on a side that the metrics can work with.
    """
    rows = 0 if used.features is None else len(used.features)
    spare, taken, note = _stand_ins(reference, used.pooled.count or rows, rows, count, fewest)
    note = note.format(noun=used.noun, score="FD")
    if not taken:
        return None, note
    if spare is not None:
        assert extractor is not None
        return (used, real_statistics(spare, extractor, taken, reference.seed)), note
    assert used.features is not None
    chosen = choose(rows, taken, reference.seed)
    parts = np.delete(used.features, chosen, axis=0), used.features[chosen]
    rest, stand_ins = map(Statistics.of_features, parts)
    return (rest, stand_ins), note


def floor_examples(
    reference: Reference, used: Dataset, count: int, fewest: int
) -> tuple[tuple[Dataset, Dataset] | None, str]:
    """As `floor_sides`, for the scores that read the examples themselves."""
    spare, taken, note = _stand_ins(reference, len(used), len(used), count, fewest)
    noun = "images" if isinstance(used.info.kind, kinds.Image) else "examples"
    note = note.format(noun=noun, score="a distance")
    if not taken:
        return None, note
    if spare is not None:
        return (used, spare.subset(choose(len(spare), taken, reference.seed))), note
    chosen = choose(len(used), taken, reference.seed)
    return (used.subset(np.delete(np.arange(len(used)), chosen)), used.subset(chosen)), note


def _stand_ins(
    reference: Reference, used: int, rows: int, count: int, fewest: int
) -> tuple[Dataset | None, int, str]:
    """Returns the set to take them from, how many to take, and a template of the note.

    With no set they come from the `rows` that are kept of the `used` examples.
    """
    spare = reference.spare_examples()
    name = max(spare, key=lambda name: min(len(spare[name]), count), default="")
    others = min(len(spare[name]), count) if spare else 0
    taken = min(count, rows // 2)

    # A distance's bias grows with 1/n + 1/m, so the lesser is nearer.
    by_others = 1 / others + 1 / used if others >= fewest else np.inf
    by_parting = 1 / taken + 1 / (rows - taken) if taken >= fewest else np.inf
    if by_others == by_parting == np.inf:
        cause = "there are too few real {noun}" if rows else "the reference holds only moments"
        return None, 0, f"none, since {cause}"
    if by_others <= by_parting:
        note = f"{others} {name} {{noun}} against the same reference"
        note = note if others == count else f"only {note}, which inflates {{score}}"
        return spare[name], others, note
    note = f"{taken} of the reference's {{noun}} against {rows - taken} others of them"
    return None, taken, f"{note}, for want of unused ones, which inflates {{score}}"

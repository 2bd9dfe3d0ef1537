"""A data set: random access to examples, and a description of them."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from diffuse import kinds
from diffuse.data.account import Account
from diffuse.errors import UserError

if TYPE_CHECKING:
    from diffuse.pretrained.text_cache import Store

Examples = dict[str, np.ndarray]
"""An array for each field, with a row for each example."""
Indices = Sequence[int] | np.ndarray
Texts = tuple[str, ...]
"""All the captions of one image."""
OWN_MASKS = "data"
"""Names the masks that came with the images."""
ENCODED_FIELDS = ("mean", "std", "features")
"""What `prepare` stores of an autoencoder and a feature encoder."""
STANDARD_FIELDS = ("image", "label", "mask", "source", "vector", "text")
SOURCE_COLUMN = "conditioning_image"
MIRRORED_FIELDS = frozenset({"image", "mask", "source"})
KEEP_FLOATS = "To keep the values as they are, train with --cfg=fields, or prepare with --floats"
WHERE_CAPTIONS_GO = (
    "Put a NAME.txt beside each image, a `text` column in metadata.csv, metadata.jsonl or Parquet "
    "files (caption_column names another), or `texts` in a .npz. To make captions from the class "
    "names, set caption_template, as in --cfg.train_ds.caption_template='a photo of {}'"
)


class FloatDataError(UserError):
    """The values do not fit 8 bits, and can be read as floats."""


class UnreadableError(UserError):
    """One example cannot be read. The others may be fine."""


class ArraySpec(NamedTuple):
    """The shape and dtype of one example's field. `text` is one object, a tuple of strings."""

    shape: tuple[int, ...]
    dtype: np.dtype


def basic_spec(shape: Sequence[int], *, floats: bool = False) -> dict[str, ArraySpec]:
    """Returns the spec of `image` and `label`, which every reader gives."""
    image = ArraySpec(tuple(shape), np.dtype(np.float32 if floats else np.uint8))
    return {"image": image, "label": ArraySpec((), np.dtype(np.int32))}


@dataclasses.dataclass(frozen=True)
class DatasetInfo:
    """What a data set holds.

    Attributes:
        name: For display.
        spec: The shape and dtype of each field. The example itself is `image`, whatever its kind.
        class_names: Empty when there are no labels.
        fingerprint: Changes with content and preprocessing, but not with place or file times.
        kind: What an example is.
        skipped: How many examples were left out as unreadable or unlabelled.
        masks: Where `mask` comes from: `data`, or a recipe such as `grid:4`.
        mask_ids_vary: Whether a mask's ids mean nothing in another, as when colours are numbered.
        codec: The description of the codec that made `mean` and `std`.
        codec_probe: That codec's latents of a fixed pattern, for `check_codec`.
        features: The name of the encoder that made `features`.
        features_sha256: That encoder's hash, if it is known.
        encoded_image: The spec of the images, where only their latents are stored.
        lacks_flips: Whether latents or features were prepared without their mirror images.
        path: The array file or folder of shards that is read, which `prepare` must not replace.
    """

    name: str
    spec: Mapping[str, ArraySpec] = dataclasses.field(hash=False)
    class_names: tuple[str, ...]
    fingerprint: str
    kind: kinds.Kind = kinds.Image()
    skipped: int = 0
    masks: str | None = None
    mask_ids_vary: bool = False
    codec: dict[str, Any] | None = None
    codec_probe: tuple[float, ...] = dataclasses.field(default=(), repr=False)
    features: str | None = None
    features_sha256: str | None = None
    encoded_image: ArraySpec | None = None
    lacks_flips: bool = False
    path: str = dataclasses.field(default="", repr=False, compare=False)

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(self.spec)

    @property
    def image_shape(self) -> tuple[Any, ...]:
        """The shape of an example, with channels last, even if only its latents are stored."""
        return (self.encoded_image or self.spec["image"]).shape

    @property
    def floats(self) -> bool:
        """Whether `image` and `source` are float32 in the data's own units, and not uint8."""
        return (self.encoded_image or self.spec["image"]).dtype == np.float32

    @property
    def can_flip(self) -> bool:
        return isinstance(self.kind, kinds.Image) and not self.lacks_flips

    def masked(self) -> "DatasetInfo":
        """Returns the description of the same data with masks of its own."""
        spec = {**self.spec, "mask": ArraySpec(self.image_shape[:-1], np.dtype(np.uint16))}
        return dataclasses.replace(self, spec=spec, masks=OWN_MASKS)

    def with_field(
        self, field: str, shape: Sequence[int], dtype: npt.DTypeLike, content: object
    ) -> "DatasetInfo":
        """Returns the description with one more field, which `content` identifies."""
        spec = {**self.spec, field: ArraySpec(tuple(shape), np.dtype(dtype))}
        fingerprint = digest(self.fingerprint, field, content)
        return dataclasses.replace(self, spec=spec, fingerprint=fingerprint)

    def as_floats(self) -> "DatasetInfo":
        """Returns the description of the same data, read as floats."""
        spec = dict(self.spec)
        for field in spec.keys() & {"image", "source"}:
            spec[field] = spec[field]._replace(dtype=np.dtype(np.float32))
        return dataclasses.replace(self, spec=spec, fingerprint=digest(self.fingerprint, "floats"))


@dataclasses.dataclass(frozen=True)
class Query:
    """What the caller of `open_dataset` asked for. `None` leaves the choice to the data.

    The reader answers in `account`. `wants_masks` says that something will read the data's own.
    """

    name: str
    size: tuple[int, int] | None
    channels: int | None
    split: str
    skip_errors: bool
    account: Account = dataclasses.field(default_factory=Account)
    floats: bool = False
    extra_fields: tuple[str, ...] = ()
    source_column: str | None = None
    vector_columns: tuple[str, ...] = ()
    caption_column: str | None = None
    label_column: str | None = None
    white: float | None = None
    all_images: bool = False
    turn_masks: bool | None = None
    wants_masks: bool = False
    kind: kinds.Kind = kinds.Image()

    @property
    def is_image(self) -> bool:
        return isinstance(self.kind, kinds.Image)

    @property
    def custom_fields(self) -> list[str]:
        """The extra fields that the user has named, such as `temperature`."""
        return sorted(set(self.extra_fields) - set(STANDARD_FIELDS))

    def require_images(self) -> None:
        """For a source that holds nothing else."""
        if not self.is_image:
            raise UserError(
                f"{self.name} holds only images, and an example must be an array of "
                f"({', '.join(self.kind.axes)}). Give a .npy, a .npz or a folder of .npy files."
            )

    def example_shape(self, stored: tuple[int, ...]) -> tuple[int, ...]:
        """Checks the rank of an example that is not an image, and adds a missing channel axis."""
        axes = self.kind.axes
        if len(axes) - len(stored) not in (0, 1) or 0 in stored:
            raise ValueError(
                f"an example has the shape {stored}, and must be ({', '.join(axes)}). Only a last "
                "axis of one channel may be left out"
            )
        return (*stored, 1)[: len(axes)]

    @property
    def label_name(self) -> str | None:
        """The column that `label_column` names, if it is not one of its two keywords."""
        return None if self.label_column in ("none", "folders") else self.label_column

    @property
    def reads_label_columns(self) -> bool:
        return self.label_column == self.label_name

    def shape(self, native: tuple[int, ...]) -> tuple[Any, ...]:
        return *(self.size or native[:-1]), self.channels or native[-1]


class Source(Protocol):
    """Storage behind a data set. Several threads read at once."""

    @property
    def decodes(self) -> bool:
        """Whether reading is slow enough to be worth many threads."""

    def __len__(self) -> int: ...

    def read(self, indices: np.ndarray, flipped: np.ndarray, fields: Sequence[str]) -> Examples:
        """Returns new arrays, in which the examples marked in `flipped` are mirrored."""


@dataclasses.dataclass(frozen=True, eq=False)
class PixelSource:
    """Labels and vectors in memory, and functions from indices to new images and masks."""

    images: Callable[[np.ndarray], np.ndarray]
    labels: np.ndarray
    decodes: bool
    masks: Callable[[np.ndarray], np.ndarray] | None = None
    sources: Callable[[np.ndarray], np.ndarray] | None = None
    vectors: np.ndarray | None = None
    custom: Mapping[str, Callable[[np.ndarray], np.ndarray]] = dataclasses.field(
        default_factory=dict
    )

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, indices: np.ndarray, flipped: np.ndarray, fields: Sequence[str]) -> Examples:
        batch = {}
        if "image" in fields:
            batch["image"] = mirror(self.images(indices), flipped)
        if "label" in fields:
            batch["label"] = self.labels[indices]
        if "mask" in fields and self.masks:
            batch["mask"] = mirror(self.masks(indices), flipped)
        if "source" in fields and self.sources:
            batch["source"] = mirror(self.sources(indices), flipped)
        if "vector" in fields and self.vectors is not None:
            batch["vector"] = self.vectors[indices]
        return batch | {name: read(indices) for name, read in self.custom.items() if name in fields}


@dataclasses.dataclass(frozen=True, eq=False)
class Captions:
    """The field `text`. Its rows have no fixed size, so it is kept apart from the `Source`.

    Attributes:
        read: Returns a new list with the captions of each index.
        counts: How many each example has.
        fingerprint: Changes with the captions.
        origin: Where they were found, for display.
        name: Says which image an index is, for messages.
        token_stores: What text encoders made of them when they were prepared.
    """

    read: Callable[[np.ndarray], list[Texts]]
    counts: np.ndarray
    fingerprint: str
    origin: str = ""
    name: Callable[[int], str] = "example {}".format
    token_stores: Sequence["Store"] = ()

    def subset(self, rows: np.ndarray) -> "Captions":
        """The fingerprint stays, since the images' own tells which examples are left."""
        return dataclasses.replace(
            self,
            read=lambda indices: self.read(rows[indices]),
            counts=self.counts[rows],
            name=lambda index: self.name(int(rows[index])),
        )


class Dataset:
    """Examples by index. `open_dataset` makes one.

    Attributes:
        names: Each example's path inside its folder or archive. `None` if it is no file of its own.
    """

    def __init__(
        self,
        source: Source,
        info: DatasetInfo,
        rows: np.ndarray | None = None,
        captions: Captions | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        self.info = info.with_field("text", (), object, captions.fingerprint) if captions else info
        self.captions, self.names = captions, names
        self._source, self._source_info, self._rows = source, info, rows

    def __len__(self) -> int:
        return len(self._source if self._rows is None else self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {field: values[0] for field, values in self.read([index]).items()}

    def __repr__(self) -> str:
        # Grain identifies a source by this text, so it must hold no address.
        return f"Dataset({self.info.name!r}, fingerprint={self.info.fingerprint!r})"

    def read(
        self,
        indices: Indices,
        *,
        fields: Sequence[str] | None = None,
        flipped: np.ndarray | bool = False,
    ) -> Examples:
        """Returns stacked examples. `flipped` mirrors all of them, or those that it marks."""
        rows = self._source_rows(indices)
        marks = np.broadcast_to(np.asarray(flipped, bool), rows.shape)
        if not self.info.can_flip and np.any(flipped):
            if not self.info.lacks_flips:
                raise UserError(
                    f"Only images are flipped, and the examples of {self.info.name} are arrays of "
                    f"({', '.join(self.info.kind.axes)}). Turn flipping off, or flip them in a "
                    "transform."
                )
            raise UserError(
                f"{self.info.name} was prepared without flips. Turn flipping off, or prepare it "
                "again without --no_flips."
            )
        fields = self._checked_fields(fields)
        stored = [field for field in fields if field != "text"]
        batch = self._source.read(rows, marks, stored) if stored else {}
        if self.captions and "text" in fields:
            batch["text"] = np.fromiter(self.captions.read(self._own_rows(indices)), object)
        return batch

    def subset(self, indices: Indices) -> "Dataset":
        """Returns the given examples, in that order, as a data set of their own."""
        chosen, info = self._own_rows(indices), self._source_info
        info = dataclasses.replace(info, fingerprint=digest(info.fingerprint, chosen))
        captions = self.captions and self.captions.subset(chosen)
        names = self.names and [self.names[row] for row in chosen.tolist()]
        return Dataset(self._source, info, self._source_rows(indices), captions, names)

    def with_captions(self, captions: Captions | None) -> "Dataset":
        """Returns the same examples with these captions in place of their own, or with none."""
        return Dataset(self._source, self._source_info, self._rows, captions, self.names)

    def _source_rows(self, indices: Indices) -> np.ndarray:
        rows = self._own_rows(indices)
        return rows if self._rows is None else self._rows[rows]

    def _own_rows(self, indices: Indices) -> np.ndarray:
        rows, count = np.asarray(indices, np.int64), len(self)
        if rows.size and not -count <= rows.min() <= rows.max() < count:
            raise IndexError(f"{self.info.name} has only {count} examples.")
        return rows % max(count, 1)

    def _checked_fields(self, fields: Sequence[str] | None) -> Sequence[str]:
        for field in fields or ():
            if field == "text" and not self.captions:
                raise UserError(
                    f"{self.info.name} has no captions, or was opened without 'text' in "
                    f"extra_fields. {WHERE_CAPTIONS_GO}."
                )
            if field in self.info.fields:
                continue
            flags = {"image": "--keep_pixels", "features": "--features", "mask": "--masks"}
            if flag := (flags | {"mean": "--codec", "std": "--codec"}).get(field):
                raise UserError(
                    f"{self.info.name} holds {', '.join(self.info.fields)}, but no {field!r}. "
                    f"Run `diffuse prepare` on the original images with {flag}."
                )
            raise UserError(
                f"{self.info.name} has no {field!r}, or was opened without it in extra_fields. "
                "It is read from an array or a table's column of that name."
            )
        return self.info.fields if fields is None else fields


def evenly_spaced(count: int, total: int) -> np.ndarray:
    """Returns `count` of the first `total` row numbers, from 0 on."""
    return np.arange(count) * total // count


def stratified(count: int, total: int) -> np.ndarray:
    """Returns a row from each of `count` equal strata of `total` rows, in order.

    The choice cannot fall in step with rows that cycle. Stored runs depend on it, so it comes from
    SplitMix64 and not from a NumPy generator, whose stream may change.
    """
    if not 0 <= count <= total:
        raise ValueError(f"Cannot choose {count} of {total} rows.")
    edges = np.arange(count + 1) * total // max(count, 1)
    bits = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> 31
    return edges[:-1] + (bits % np.diff(edges).astype(np.uint64)).astype(np.int64)


def mirror(images: np.ndarray, flipped: np.ndarray) -> np.ndarray:
    """Mirrors the marked NHWC images or NHW masks from left to right, in place."""
    if flipped.any():
        # NumPy copies a channel at a time three times as fast as it copies whole pixels.
        for channel in np.moveaxis(images, -1, 0) if images.ndim == 4 else [images]:
            channel[flipped] = channel[flipped, :, ::-1]
    return images


def digest(*parts: Any) -> str:
    """Returns a short hash of arrays and JSON values."""
    hashed = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        data = part.tobytes() if is_array else json.dumps(part, sort_keys=True).encode()
        hashed.update(hashlib.sha256(data).digest())
    return hashed.hexdigest()[:32]

"""A data set: random access to dicts of arrays, and a description of them."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from diffuse import kinds
from diffuse.data import transforms
from diffuse.data.recordings import Recording
from diffuse.errors import UserError

if TYPE_CHECKING:
    from diffuse.pretrained.text.text_cache import Store

Examples = dict[str, np.ndarray]
"""An array for each field, with a row for each example."""
Column = Callable[[np.ndarray], np.ndarray]
"""Returns a new array with one field of the given rows."""
Indices = Sequence[int] | np.ndarray
Texts = tuple[str, ...]
"""All the captions of one image."""
OWN_MASKS = "data"
"""Names the masks that came with the images."""
ENCODED_FIELDS = ("mean", "std", "features")
"""What `prepare` stores of an autoencoder and a feature encoder."""
STANDARD_FIELDS = ("image", "label", "mask", "source", "vector", "text")
KEEP_FLOATS = "To keep the values as they are, train with --cfg=fields, or prepare with --floats"
WHERE_CAPTIONS_GO = (
    "Put a NAME.txt beside each image, a `text` column in metadata.csv, metadata.jsonl or Parquet "
    "files (caption_column names another), or `texts` in a .npz. To make captions from the class "
    "names, set caption_template, as in --cfg.train_ds.caption_template='a photo of {}'"
)
_PREPARE_FLAGS = {"image": "--keep_pixels", "features": "--features", "mask": "--masks"}
_PREPARE_FLAGS |= {"mean": "--codec", "std": "--codec"}


class FloatDataError(UserError):
    """The values do not fit 8 bits, and can be read as floats."""


class UnreadableError(UserError):
    """One example cannot be read. The others may be fine."""


class ArraySpec(NamedTuple):
    """The shape and dtype of one example's field. `text` is one object, a tuple of strings."""

    shape: tuple[int, ...]
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class DatasetInfo:
    """What a data set holds.

    Attributes:
        name: For display.
        spec: The shape and dtype of each field. The example itself is `image`, whatever its kind.
        class_names: Empty when there are no labels.
        fingerprint: Changes with content and preprocessing, but not with place or file times.
        kind: What an example is, with what the data says of it, such as its channels' names.
        has_missing: Whether the data that it was opened from has NaN in `image`.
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
    has_missing: bool = False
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


@dataclasses.dataclass(frozen=True, eq=False)
class Reader:
    """The storage behind a data set. Several threads read at once.

    Attributes:
        read: Returns new arrays, with the given fields of the given rows. There may be no rows.
        decodes: Whether reading is slow enough to be worth many threads.
        stores_flips: Whether each example has two rows, the second for its mirror image.
        segments: Whether masks are computed at each read.
        fast: Reads the same examples with a faster resizing, whose pixels differ a little.
    """

    count: int
    fields: Sequence[str]
    read: Callable[[np.ndarray, Sequence[str]], Examples]
    decodes: bool = False
    stores_flips: bool = False
    segments: bool = False
    fast: "Reader | None" = None

    @classmethod
    def of(cls, count: int, columns: Mapping[str, Column], *, decodes: bool = False) -> "Reader":
        """For fields that are each read by themselves."""

        def read(rows: np.ndarray, fields: Sequence[str]) -> Examples:
            return {field: columns[field](rows) for field in fields}

        return cls(count, tuple(columns), read, decodes)

    def spec(self) -> dict[str, ArraySpec]:
        empty = self.read(np.arange(0), self.fields)
        return {f: ArraySpec(empty[f].shape[1:], empty[f].dtype) for f in self.fields}


def column(read: Callable[[int], np.ndarray], shape: Sequence[int], dtype: type) -> Column:
    """Makes a column of a function that reads one example."""

    def read_rows(rows: np.ndarray) -> np.ndarray:
        values: np.ndarray = np.empty((len(rows), *shape), dtype)
        for index, row in enumerate(rows.tolist()):
            values[index] = read(row)
        return values

    return read_rows


@dataclasses.dataclass(frozen=True, eq=False)
class Captions:
    """The field `text`. Its rows have no fixed size, so it is kept apart from the `Reader`.

    Attributes:
        read: Returns a new list with the captions of each index.
        counts: How many each example has.
        fingerprint: Changes with the captions.
        origin: Where they were found, for display.
        name: Names the image at an index, for messages.
        token_stores: The outputs of text encoders that were prepared for them.
    """

    read: Callable[[np.ndarray], list[Texts]]
    counts: np.ndarray
    fingerprint: str
    origin: str = ""
    name: Callable[[int], str] = "example {}".format
    token_stores: Sequence["Store"] = ()

    def subset(self, rows: np.ndarray) -> "Captions":
        """The fingerprint stays, since that of the images covers which examples are left."""
        return dataclasses.replace(
            self,
            read=lambda indices: self.read(rows[indices]),
            counts=self.counts[rows],
            name=lambda index: self.name(int(rows[index])),
        )


@dataclasses.dataclass(eq=False, repr=False)
class Dataset:
    """Examples by index. `open_dataset` makes one.

    Attributes:
        stored: As `info`, without the captions.
        names: Each example's path inside its folder or archive. `None` if it is not a file.
        rows: For a subset, the reader's row for each index.
        recording: What the examples are windows or frames of, if they are in time order.
    """

    reader: Reader
    stored: DatasetInfo
    captions: Captions | None = None
    names: Sequence[str] | None = None
    rows: np.ndarray | None = None
    recording: Recording | None = None

    def __post_init__(self) -> None:
        self.info = self.stored
        if self.captions:
            spec = {**self.stored.spec, "text": ArraySpec((), np.dtype(object))}
            fingerprint = digest(self.stored.fingerprint, "text", self.captions.fingerprint)
            self.info = dataclasses.replace(self.stored, spec=spec, fingerprint=fingerprint)

    def __len__(self) -> int:
        return self.reader.count if self.rows is None else len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {field: values[0] for field, values in self.read([index]).items()}

    def __repr__(self) -> str:
        # A user's Grain pipeline identifies a source by this text, so it holds no address.
        return f"Dataset({self.info.name!r}, fingerprint={self.info.fingerprint!r})"

    @property
    def starts(self) -> np.ndarray:
        """The step of `recording` at which each example begins."""
        return np.arange(len(self)) if self.rows is None else self.rows

    def read(
        self,
        indices: Indices,
        *,
        fields: Sequence[str] | None = None,
        flipped: np.ndarray | bool = False,
    ) -> Examples:
        """Returns stacked examples. `flipped` mirrors all of them, or those that it marks."""
        fields = self.info.fields if fields is None else fields
        self._check(fields, flipped)
        chosen, rows = self._rows_at(indices)
        flipped = np.broadcast_to(np.asarray(flipped, bool), rows.shape)
        arrays = [field for field in fields if field != "text"]
        if not arrays:
            batch = {}
        elif self.reader.stores_flips:
            batch = self.reader.read(2 * rows + flipped, arrays)
        else:
            batch = transforms.flip(self.reader.read(rows, arrays), flipped)
        if self.captions and "text" in fields:
            batch["text"] = np.fromiter(self.captions.read(chosen), object)
        return batch

    def subset(self, indices: Indices) -> "Dataset":
        """Returns the given examples, in that order, as a data set."""
        chosen, rows = self._rows_at(indices)
        info = dataclasses.replace(self.stored, fingerprint=digest(self.stored.fingerprint, chosen))
        captions = self.captions and self.captions.subset(chosen)
        names = self.names and [self.names[row] for row in chosen.tolist()]
        return Dataset(self.reader, info, captions, names, rows, self.recording)

    def with_captions(self, captions: Captions | None) -> "Dataset":
        """Returns the same examples with these captions, or with none."""
        return dataclasses.replace(self, captions=captions)

    def with_reader(self, reader: Reader, change: str, **details: Any) -> "Dataset":
        """Returns the same rows from a reader that wraps this one. `change` identifies how."""
        fingerprint = digest(self.stored.fingerprint, change)
        info = dataclasses.replace(
            self.stored, spec=reader.spec(), fingerprint=fingerprint, **details
        )
        return dataclasses.replace(self, reader=dataclasses.replace(reader, fast=None), stored=info)

    def with_fast_resizing(self) -> "Dataset":
        """For training alone: the fingerprint stays, so nothing may be stored of its pixels."""
        return dataclasses.replace(self, reader=self.reader.fast or self.reader)

    def _rows_at(self, indices: Indices) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices, counted from the start, and the reader's rows for them."""
        chosen, count = np.asarray(indices, np.int64), len(self)
        if chosen.size and not -count <= chosen.min() <= chosen.max() < count:
            raise IndexError(f"{self.info.name} has only {count} examples.")
        chosen = chosen % max(count, 1)
        return chosen, chosen if self.rows is None else self.rows[chosen]

    def _check(self, fields: Sequence[str], flipped: np.ndarray | bool) -> None:
        info = self.info
        if info.lacks_flips and np.any(flipped):
            raise UserError(
                f"{info.name} was prepared without flips. Turn flipping off, or prepare it again "
                "without --no_flips."
            )
        if not info.can_flip and np.any(flipped):
            raise UserError(
                f"Only images are flipped, and the examples of {info.name} are arrays of "
                f"({', '.join(info.kind.axes)}). Turn flipping off, or flip them in a transform."
            )
        for field in (field for field in fields if field not in info.spec):
            if field == "text":
                raise UserError(
                    f"{info.name} has no captions, or was opened without 'text' in extra_fields. "
                    f"{WHERE_CAPTIONS_GO}."
                )
            if field in _PREPARE_FLAGS:
                raise UserError(
                    f"{info.name} holds {', '.join(info.fields)}, but no {field!r}. Run `diffuse "
                    f"prepare` on the original images with {_PREPARE_FLAGS[field]}."
                )
            raise UserError(
                f"{info.name} has no {field!r}, or was opened without it in extra_fields. It is "
                "read from an array or a table's column of that name."
            )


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


def digest(*parts: Any) -> str:
    """Returns a short hash of arrays and JSON values."""
    hashed = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        data = part.tobytes() if is_array else json.dumps(part, sort_keys=True).encode()
        hashed.update(hashlib.sha256(data).digest())
    return hashed.hexdigest()[:32]

"""What an example is: an image, or any other array. A kind plots examples and writes them."""

import dataclasses
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple, Protocol, Self

import numpy as np
import numpy.typing as npt

from diffuse import animations, formats, pictures, pixels, plots, vocabulary
from diffuse.errors import UserError, require_extra, suggest

__all__ = ["Array", "Examples", "Image", "Kind", "Points", "Series", "Tokens", "Video", "Volume"]

SAMPLE_MARK = b"diffuse sample"
"""In a file, it says that the values are samples in the data's own units."""
_KIND_MARK = SAMPLE_MARK + b" of the kind "
_LONGEST_MARK = 60_000  # It must fit a zip file's comment.
LARGEST_VOCABULARY = 2**20
_MOST_TEXTS_SHOWN = 64
_OF_GRIDS = ("histogram_error", "spectrum_error")


class Examples(NamedTuple):
    """A set to plot or write, in the data's own units.

    Attributes:
        pairs: Each example with its label. They may be a stream, to be read once.
        class_names: The name of each label. Empty if there are no classes.
        scale: The statistics of the training data's channels, if it is floats.
    """

    pairs: Iterable[tuple[np.ndarray, int]]
    total: int
    class_names: Sequence[str] = ()
    scale: pictures.Scale | None = None


class Kind(Protocol):
    """A frozen dataclass of JSON-friendly fields. Subclass it to inherit the defaults."""

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of one example's axes. Channels come last."""

    @property
    def dtype(self) -> str:
        """`float32`, in the data's own units, or `uint8` for pixels that are not read as floats."""
        return "float32"

    @property
    def channel_names(self) -> tuple[str, ...]:
        """The columns or variables that the channels were read from, if they have names."""
        return ()

    @property
    def vocabulary_size(self) -> int:
        """How many whole numbers a value may be, if the values are symbols. Else it is 0."""
        return 0

    @property
    def features(self) -> str | None:
        """What scores compare examples by. With None, `aux.features` or `--features` chooses."""
        return "values"

    @property
    def metrics(self) -> tuple[str, ...]:
        """What `diffuse score` and the evaluator `fid` measure, unless they are told."""
        return ("fd",)

    @property
    def suffixes(self) -> tuple[str, ...]:
        """The endings of the files that `write` makes, which `diffuse sample --out` then takes."""
        return ()

    @property
    def previews(self) -> tuple[str, ...]:
        """Those that training writes beside each picture. A report shows `.gif` and `.txt`."""
        return ()

    def picture(self, examples: np.ndarray) -> np.ndarray | None:
        """Returns a uint8 NHWC tile for each example, which is in the data's own units.

        With None, each is shown as a heat map.
        """
        return None

    def columns(
        self, title: str, examples: np.ndarray, scale: pictures.Scale | None
    ) -> list[pictures.Column]:
        """Returns what a grid shows. Override it for several views, or to use the data's scale."""
        if (tiles := self.picture(examples)) is None:
            return [pictures.heat_map(title, examples, scale)]
        tiles = np.asarray(tiles)
        if tiles.dtype != np.uint8 or tiles.ndim != 4 or len(tiles) != len(examples):
            raise UserError(
                f"{type(self).__name__}.picture returned {tiles.dtype} {tiles.shape} for "
                f"{len(examples)} examples. Return a uint8 tile for each, as NHWC."
            )
        return [pictures.Column(title, tiles)]

    def input_columns(self, title: str, values: np.ndarray) -> list[pictures.Column]:
        """Shows a condition that has another shape than the examples, such as a class map."""
        if values.ndim == 4 and values.dtype == np.uint8:
            return pictures.columns(title, values)
        return [pictures.heat_map(title, values)]

    def plot(self, samples: Examples, data: Examples | None) -> np.ndarray:
        """Override it to show a whole set in one uint8 RGB picture, in place of a grid."""
        raise UserError(f"{type(self).__name__} has no plot of a whole set.")

    def check_writable(self, suffix: str) -> None:
        """Refuses, before any sampling, what lacks a package. A folder's suffix is empty."""
        return None

    def write(self, stream: IO[bytes], suffix: str, samples: Examples) -> None:
        """Writes all the samples into one file, for one of `suffixes`."""
        raise UserError(f"{type(self).__name__} cannot write {suffix}. Give it a method `write`.")

    def file(self, example: np.ndarray) -> tuple[str, bytes]:
        """Returns the suffix and the content of the file that holds one example."""
        content = io.BytesIO()
        np.save(content, example)
        return ".npy", content.getvalue() + mark(self)  # NumPy ignores what follows the array.


@dataclasses.dataclass(frozen=True)
class Image(Kind):
    """A picture, or a field of floats on a grid. Only these are decoded, cropped and flipped."""

    channel_names: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    axes = ("height", "width", "channels")
    dtype, features = "uint8", None

    def picture(self, examples: np.ndarray) -> np.ndarray:
        return pictures.cards_of(self.columns("sample", examples, None)).images

    def columns(
        self, title: str, examples: np.ndarray, scale: pictures.Scale | None
    ) -> list[pictures.Column]:
        return pictures.columns(title, examples, scale, self.channel_names)

    def input_columns(self, title: str, values: np.ndarray) -> list[pictures.Column]:
        is_image = values.ndim == 4
        return pictures.columns(title, values) if is_image else super().input_columns(title, values)

    def file(self, example: np.ndarray) -> tuple[str, bytes]:
        if example.dtype == np.uint8 and example.shape[-1] <= pixels.PNG_CHANNELS:
            return ".png", pixels.as_png(example)
        import tifffile  # Only what no PNG holds needs it.

        content, is_grey = io.BytesIO(), example.shape[-1] == 1
        values, planes = (example[..., 0], None) if is_grey else (example, "contig")
        tifffile.imwrite(
            content, values, photometric="minisblack", planarconfig=planes, software=SAMPLE_MARK
        )
        return ".tif", content.getvalue()


@dataclasses.dataclass(frozen=True)
class Array(Kind):
    """Floats with these axes, which are read as they are stored."""

    axes: tuple[str, ...] = ("channels",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "axes", tuple(self.axes))


@dataclasses.dataclass(frozen=True)
class Points(Kind):
    """A row of numbers, such as a table's."""

    channel_names: tuple[str, ...] = ()
    axes = ("channels",)
    metrics, suffixes = ("sliced_wasserstein", "c2st"), (".csv",)

    def plot(self, samples: Examples, data: Examples | None) -> np.ndarray:
        sets = {}
        for title, examples in ("data", data), ("samples", samples):
            if examples is not None:
                points, labels = zip(*examples.pairs, strict=True)
                sets[title] = np.stack(points), np.array(labels)
        return plots.scatter(sets, self.channel_names, samples.class_names)

    def write(self, stream: IO[bytes], suffix: str, samples: Examples) -> None:
        formats.write_csv(stream, samples.pairs, self.channel_names, samples.class_names)


@dataclasses.dataclass(frozen=True)
class Series(Kind):
    """Channels at equal steps of time."""

    channel_names: tuple[str, ...] = ()
    axes = ("time", "channels")
    metrics, suffixes = _OF_GRIDS, (".csv",)

    def columns(
        self, title: str, examples: np.ndarray, scale: pictures.Scale | None
    ) -> list[pictures.Column]:
        if examples.shape[-1] > plots.MOST_CURVES:
            return super().columns(title, examples, scale)
        scale = scale or pictures.Scale.of(examples)
        tiles = np.stack([plots.curves(series, scale, self.channel_names) for series in examples])
        return [pictures.Column(title, tiles, is_wide=True)]

    def input_columns(self, title: str, values: np.ndarray) -> list[pictures.Column]:
        if values.ndim != 3:
            return super().input_columns(title, values)
        if values.dtype != np.uint8:
            return Series().columns(title, values, None)
        return [pictures.Column(title, plots.bands(values))]

    def write(self, stream: IO[bytes], suffix: str, samples: Examples) -> None:
        formats.write_csv(stream, samples.pairs, self.channel_names, samples.class_names)


@dataclasses.dataclass(frozen=True)
class Volume(Kind):
    """Voxels. Those of NIfTI files run to the right, to the front and upwards (RAS+).

    Attributes:
        spacing: A voxel's sides, in millimetres.
        normalised: Whether each volume was scaled by itself, and so is not in its file's units.
    """

    channel_names: tuple[str, ...] = ()
    spacing: tuple[float, float, float] = (1.0, 1.0, 1.0)
    normalised: bool = False
    axes = ("depth", "height", "width", "channels")
    metrics = _OF_GRIDS

    def columns(
        self, title: str, examples: np.ndarray, scale: pictures.Scale | None
    ) -> list[pictures.Column]:
        views = pictures.slices(examples, self.spacing)
        return pictures.of_views(title, views, scale, self.channel_names)

    def input_columns(self, title: str, values: np.ndarray) -> list[pictures.Column]:
        if values.ndim != 5:
            return super().input_columns(title, values)
        return Volume(spacing=self.spacing).columns(title, values, None)

    def check_writable(self, suffix: str) -> None:
        if not suffix:
            require_extra("nifti", ["nibabel"], "write a folder of NIfTI files")

    def file(self, example: np.ndarray) -> tuple[str, bytes]:
        return ".nii.gz", formats.as_nifti(example, self.spacing, SAMPLE_MARK, mark(self))


@dataclasses.dataclass(frozen=True)
class Video(Kind):
    """Frames of pixels, or of floats on a grid."""

    channel_names: tuple[str, ...] = ()
    fps: float = 10.0
    axes = ("time", "height", "width", "channels")
    dtype, metrics = "uint8", _OF_GRIDS
    suffixes, previews = animations.SUFFIXES, (".gif",)

    def columns(
        self, title: str, examples: np.ndarray, scale: pictures.Scale | None
    ) -> list[pictures.Column]:
        return pictures.of_views(title, pictures.film_strip(examples), scale, self.channel_names)

    def input_columns(self, title: str, values: np.ndarray) -> list[pictures.Column]:
        if values.ndim != 5:
            return super().input_columns(title, values)
        return Video().columns(title, values, None)

    def check_writable(self, suffix: str) -> None:
        animations.check_writable(suffix)

    def write(self, stream: IO[bytes], suffix: str, samples: Examples) -> None:
        """Floats go through the colour map, with their channels side by side."""
        shown = (pictures.columns("", clip, samples.scale) for clip, _ in samples.pairs)
        clips = (np.concatenate([column.tiles for column in each], axis=2) for each in shown)
        animations.write(stream, suffix, clips, samples.total, self.fps, bool(samples.scale))


@dataclasses.dataclass(frozen=True)
class Tokens(Kind):
    """A sequence of symbols, numbered from 0. The data gives whatever is left unset.

    Attributes:
        vocabulary_size: For an array, by default its highest number and one.
        characters: The character that each number stands for, in text that is read by characters.
        tokenizer: A `tokenizer.json`, or a folder or hub name that has one. A model holds its JSON.
        by_line: Each line of text is an example, and a last symbol pads it to the length.
    """

    vocabulary_size: int = 0
    characters: str = ""
    tokenizer: str | None = None
    by_line: bool = False
    axes, dtype = ("time",), "int32"
    metrics = ("unigram_error", "bigram_error", "trigram_error")
    suffixes = previews = (".txt",)

    def __post_init__(self) -> None:
        if not 0 <= self.vocabulary_size <= LARGEST_VOCABULARY:
            raise UserError(
                f"A vocabulary of {self.vocabulary_size:,} symbols is not within 1 to "
                f"{LARGEST_VOCABULARY:,}. Number the symbols from 0, with no gaps."
            )

    @property
    def is_text(self) -> bool:
        return bool(self.characters or self.tokenizer)

    def sized(self, highest: int = 0) -> Self:
        """Sets an unset size: that of the text's vocabulary, or one that holds this number."""
        size = highest + 1
        if self.is_text:
            size = vocabulary.size(self.characters, self.tokenizer) + self.by_line
        return dataclasses.replace(self, vocabulary_size=self.vocabulary_size or size)

    def encode(self, text: str, name: str = "The text") -> np.ndarray:
        """Returns its tokens. With no characters or tokenizer, it is numbers such as `3 1 4`."""
        return self.encode_all([text], name)[0]

    def encode_all(self, texts: Sequence[str], name: str) -> list[np.ndarray]:
        if self.is_text:
            return vocabulary.encode(texts, self.characters, self.tokenizer, name)
        return [self.checked(vocabulary.numbers(text, name), name) for text in texts]

    def decode(self, tokens: npt.ArrayLike) -> str:
        """Returns the text of one example, without its padding."""
        numbers = self.checked(np.asarray(tokens), "The example")
        if not self.is_text:
            return " ".join(map(str, numbers.tolist()))
        numbers = numbers[~self._is_padding(numbers)]
        return vocabulary.decode(numbers.tolist(), self.characters, self.tokenizer)

    def checked(self, values: np.ndarray, name: str) -> np.ndarray:
        """Returns them as int32, if each is a symbol."""
        if values.dtype.kind not in "buif":
            raise UserError(f"{name} holds values of type {values.dtype}. Give whole numbers.")
        last = (self.vocabulary_size or LARGEST_VOCABULARY) - 1
        for is_bad, problem in [
            (values != np.rint(values), "which is not a whole number"),
            (values < 0, "which is negative"),
            (values > last, "which is outside the vocabulary"),
        ]:
            if is_bad.any():
                raise UserError(
                    f"{name} holds the token {values[is_bad][0]:.10g}, {problem}. Give whole "
                    f"numbers from 0 to {last:,}."
                )
        return values.astype(np.int32)

    def stacked(self, rows: Sequence[np.ndarray], length: int, name: str) -> np.ndarray:
        """Returns whole examples as (N, length). Lines are padded."""
        lengths = np.array([len(row) for row in rows])
        if (misfits := lengths > length if self.by_line else lengths != length).any():
            raise UserError(
                f"Example {misfits.argmax()} of {name}, counted from 0, has "
                f"{lengths[misfits][0]:,} tokens. Give {'at most ' * self.by_line}{length:,}."
            )
        tokens = np.full((len(rows), length), self.vocabulary_size - 1, np.int32)
        tokens[np.arange(length) < lengths[:, None]] = np.concatenate(rows)
        return tokens

    def counts(self, examples: np.ndarray) -> np.ndarray:
        """Returns how many tokens each has. All of its padding is one, for the end of the line."""
        padding = self._is_padding(examples)
        return (~padding).sum(axis=1) + padding.any(axis=1)

    def plot(self, samples: Examples, data: Examples | None) -> np.ndarray:
        texts = list(self._texts(samples, with_classes=True))
        return plots.page("".join(texts[:_MOST_TEXTS_SHOWN]))

    def write(self, stream: IO[bytes], suffix: str, samples: Examples) -> None:
        stream.writelines(text.encode() for text in self._texts(samples))

    def file(self, example: np.ndarray) -> tuple[str, bytes]:
        return ".txt", (self.decode(example) + "\n" * self._is_one_line).encode()

    @property
    def _is_one_line(self) -> bool:
        return self.by_line or not self.is_text

    def _is_padding(self, tokens: np.ndarray) -> np.ndarray:
        return (tokens == self.vocabulary_size - 1) & self.by_line

    def _texts(self, samples: Examples, with_classes: bool = False) -> Iterator[str]:
        for number, (tokens, label) in enumerate(samples.pairs, 1):
            name = pictures.on_one_line(samples.class_names[label]) if samples.class_names else ""
            note = f" ({name})" if name else ""
            if self._is_one_line:
                yield f"{self.decode(tokens)}{note * with_classes}\n"
            else:
                yield f"=== sample {number}{note} ===\n{self.decode(tokens)}\n"


BY_NAME: dict[str, Kind] = {
    "images": Image(),
    "points": Points(),
    "series": Series(),
    "volumes": Volume(),
    "video": Video(),
    "tokens": Tokens(),
}


def named(kind: Kind | str) -> Kind:
    if not isinstance(kind, str):
        if Kind not in type(kind).__mro__:
            raise UserError(f"{kind!r} is no kind of example. Subclass diffuse.kinds.Kind.")
        return kind
    if kind not in BY_NAME:
        raise UserError(f"There is no kind of example {kind!r}. {suggest(kind, BY_NAME)}")
    return BY_NAME[kind]


def plots_whole_sets(kind: Kind) -> bool:
    return type(kind).plot is not Kind.plot


def require_images(kind: Kind, what: str, fix: str = "Leave it out") -> None:
    """Refuses, by name, what has a meaning only for images."""
    if not isinstance(kind, Image):
        raise UserError(
            f"{what} is for images, and these examples are {type(kind).__name__}"
            f"({', '.join(kind.axes)}). {fix}."
        )


def mark(kind: Kind) -> bytes:
    """Returns what follows the samples in a file. It names no class, so reading imports nothing."""
    if isinstance(kind, Image):
        return SAMPLE_MARK
    name = next((name for name, known in BY_NAME.items() if type(known) is type(kind)), None)
    known: Any = kind
    fields = dataclasses.asdict(known) if name else {"axes": kind.axes}
    if len(json.dumps(fields)) >= _LONGEST_MARK:
        fields = {} if isinstance(kind, Tokens) else fields | {"channel_names": ()}
    return _KIND_MARK + json.dumps([name, fields]).encode()


def from_mark(data: bytes) -> Kind | None:
    """Returns the kind that a mark in these bytes states, unless they are images."""
    _, found, rest = data.rpartition(_KIND_MARK)
    if not found:
        return None
    name, fields = json.JSONDecoder().raw_decode(rest.decode("latin-1"))[0]
    known: Any = BY_NAME.get(name, Array())
    return type(known)(**{key: tuple(x) if isinstance(x, list) else x for key, x in fields.items()})

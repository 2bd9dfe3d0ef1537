"""Writes a stream of samples to a folder, a picture or one file, a batch at a time."""

import argparse
import itertools
import math
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple, Self

import numpy as np
import numpy.typing as npt
from etils import epath

from diffuse import kinds, pictures, pixels
from diffuse.cli import overwriting
from diffuse.data.query import VOCABULARY
from diffuse.data.readers import npy
from diffuse.errors import UserError
from diffuse.models.description import Description
from diffuse.utils import files
from diffuse.utils.progress import Progress, say

Batches = Iterable[tuple[np.ndarray, np.ndarray]]
"""Pairs of samples and their labels."""
NULL_CLASS = "no class"

_FORMATS = (".png", ".npz", ".npy")
# No one means a folder by these.
_OTHER_FORMATS = {
    *(".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".pdf", ".svg", ".zip", ".pt"),
    *(".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".json", ".nii", ".gz", ".nc", ".zarr", ".h5"),
    *(".hdf5", ".mat", ".mp4", ".mov", ".avi", ".webm", ".mkv", ".wav"),
}
_PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # By number of channels.


class Contents(NamedTuple):
    """What a file says of its samples.

    Attributes:
        scale: The statistics of a float model's channels.
        show_classes: Whether a grid has its class below each tile.
        prompts: They repeat, and go beside the samples of a folder or a .npz, or into a grid.
        stems: Each sample's path in a folder, with no suffix. By default they are numbered.
    """

    scale: pictures.Scale | None = None
    is_latent: bool = False
    class_names: Sequence[str] = ()
    show_classes: bool = False
    prompts: Sequence[str] = ()
    stems: Sequence[str] = ()
    kind: kinds.Kind = kinds.Image()

    @classmethod
    def of(
        cls, model: Description, show_classes: bool, prompts: Iterable[str], stems: Sequence[str]
    ) -> Self:
        if show_classes and not model.class_names:
            raise UserError("This model has no classes. Leave out --show_classes.")
        names, texts = model.class_names, list(prompts)
        is_latent = model.is_latent or bool(model.kind.vocabulary_size)  # Neither is pixels.
        return cls(model.scale, is_latent, names, show_classes, texts, stems, model.kind)


def out_path(args: argparse.Namespace, inputs: Iterable[str | None]) -> epath.Path:
    """Returns `--out`, unless it would overwrite an input."""
    overwriting.check("--out", args.out, [*inputs, args.noise], models=(args.model, args.guide))
    path = files.absolute(args.out)
    if args.show_classes and not is_grid(path):
        raise UserError("--show_classes labels a grid. Give --out=FILE.png, or leave it out.")
    return path


def check_writable(path: epath.Path, kind: kinds.Kind) -> None:
    if is_file := _is_file(path, kind):
        if path.is_dir():
            raise UserError(
                f"{path} is a folder, but its name asks for a file. Choose another path."
            )
    elif path.suffix.lower() in _OTHER_FORMATS:
        *others, last = *kind.suffixes, *_FORMATS
        raise UserError(
            f"This model's samples cannot be {path.suffix}. Give a folder, {', '.join(others)} or "
            f"{last}."
        )
    else:
        files.check_unused(path)
    kind.check_writable(path.suffix.lower() if is_file else "")


def _is_file(path: epath.Path, kind: kinds.Kind) -> bool:
    return path.suffix.lower() in (*_FORMATS, *kind.suffixes)


def is_grid(path: epath.Path) -> bool:
    return path.suffix.lower() == ".png"


def is_decoded(path: epath.Path) -> bool:
    """A `.npy` stores the solver's output as it is."""
    return path.suffix.lower() != ".npy"


def check_finite(x: npt.ArrayLike) -> None:
    if not np.isfinite(x).all():
        raise UserError(
            "The samples hold NaN or infinity, so nothing was written. Try less guidance, more "
            "steps or an earlier checkpoint, and check any --noise."
        )


def write(path: epath.Path, batches: Batches, count: int, contents: Contents = Contents()) -> None:
    """Writes the `count` samples in the form that the path's suffix asks for."""
    labels: list[int] = []
    kind, suffix = contents.kind, path.suffix.lower()
    scale = None if contents.is_latent else contents.scale  # That of the solver's output.
    check_writable(path, kind)

    def counted(progress: Progress) -> Iterator[tuple[np.ndarray, int]]:
        for samples, classes in batches:
            labels.extend(classes.tolist())
            progress.update(len(labels))
            yield from zip(samples, classes, strict=False)

    with Progress("Sampling", count) as progress:
        pairs = counted(progress)
        samples = (sample for sample, _ in pairs)
        names = (*contents.class_names, NULL_CLASS) if contents.class_names else ()
        whole = kinds.Examples(pairs, count, names, contents.scale)
        if not _is_file(path, kind):
            with files.filling(path) as folder:
                _write_folder(folder, samples, count, contents)
            return
        with files.replacing(path) as partial, partial.open("wb") as stream:
            if suffix in kind.suffixes:
                kind.write(stream, suffix, whole)
            elif is_grid(path) and kinds.plots_whole_sets(kind):
                stream.write(pixels.as_png(kind.plot(whole, None)))
            elif is_grid(path):
                _write_png(stream, _grid_strips(pairs, count, contents))
            elif is_decoded(path):
                _write_npz(stream, samples, labels, count, contents)
            else:
                _write_npy(stream, samples, count)
                if not isinstance(contents.kind, kinds.Image):
                    stream.write(kinds.mark(contents.kind))
                npy.write_record(stream, scale, contents.is_latent)
    if scale and not is_decoded(path):
        say(
            "note: A .npy holds the solver's output, in which each channel is standardised. For "
            "the data's own units, give --out a .npz or a folder."
        )


def _write_folder(
    folder: epath.Path, samples: Iterable[np.ndarray], count: int, contents: Contents
) -> None:
    digits, prompts = max(6, len(str(count - 1))), contents.prompts
    for index, sample in enumerate(samples):
        stem = contents.stems[index] if contents.stems else f"{index:0{digits}d}"
        suffix, data = contents.kind.file(sample)
        stem = stem.removesuffix(suffix.rpartition(".")[0])  # Such as .nii, of .nii.gz.
        (folder / stem).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{stem}{suffix}").write_bytes(data)
        if prompts and suffix != ".txt":
            line = pictures.on_one_line(prompts[index % len(prompts)]) + "\n"
            (folder / f"{stem}.txt").write_bytes(line.encode())


def _write_npy(stream: IO[bytes], samples: Iterable[np.ndarray], count: int) -> None:
    for index, sample in enumerate(samples):
        if index == 0:
            shape = (count, *sample.shape)
            header = {"descr": sample.dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(stream, header)
        stream.write(sample.tobytes())


def _write_npz(
    stream: IO[bytes],
    samples: Iterable[np.ndarray],
    labels: list[int],
    count: int,
    contents: Contents,
) -> None:
    """`labels` is whole once the samples have been read."""
    with zipfile.ZipFile(stream, "w") as archive:
        archive.comment = kinds.mark(contents.kind)
        with archive.open("arr_0.npy", "w", force_zip64=True) as entry:
            _write_npy(entry, samples, count)
        names = list(contents.class_names)
        names += [NULL_CLASS] if names and len(names) in labels else []
        small: dict[str, np.ndarray] = {"arr_1": np.array(labels, np.int64)}
        small |= {"layout": np.array("NHWC")} if isinstance(contents.kind, kinds.Image) else {}
        small["class_names"] = np.array(names, str)
        for key in VOCABULARY:  # A tokenizer is too long for the comment.
            small |= {key: np.array(value)} if (value := getattr(contents.kind, key, 0)) else {}
        for key, texts in ("texts", contents.prompts), ("names", contents.stems):
            small |= {key: np.resize(np.array(texts, str), count)} if texts else {}
        for key, values in small.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                np.save(entry, values)


def _grid_strips(
    pairs: Iterator[tuple[np.ndarray, int]], count: int, contents: Contents
) -> Iterator[tuple[np.ndarray, int]]:
    """Yields a grid from the top down, a row of tiles at a time, with the whole's height."""

    def cards_of(samples: np.ndarray) -> pictures.Cards:
        shown = contents.kind.columns("sample", samples, contents.scale)
        return pictures.cards_of(shown, for_captions=bool(contents.prompts))

    first = next(pairs)
    pairs, per_row = itertools.chain([first], pairs), cards_of(first[0][None]).per_row(count)
    rows, captions = math.ceil(count / per_row), itertools.cycle(contents.prompts)
    for row in range(rows):
        samples, labels = map(np.stack, zip(*itertools.islice(pairs, per_row), strict=True))
        cards = cards_of(samples)
        if contents.show_classes:
            cards = cards.named(labels, contents.class_names)
        if contents.prompts:
            cards = cards.captioned([next(captions) for _ in samples])
        # Only the first row has the heading, and each later one shares its upper border.
        strip, pitch = cards.grid(per_row), cards.images.shape[1] + 1
        strip = strip if strip.shape[-1] <= pixels.PNG_CHANNELS else pixels.displayable(strip)
        yield strip[-pitch:] if row else strip, len(strip) + (rows - 1) * pitch


def _write_png(stream: IO[bytes], strips: Iterable[tuple[np.ndarray, int]]) -> None:
    """Encodes the PNG a strip at a time. Pillow would need the whole grid at once."""

    def chunk(kind: bytes, data: bytes) -> None:
        stream.write(struct.pack(">I4s", len(data), kind) + data)
        stream.write(struct.pack(">I", zlib.crc32(kind + data)))

    compressor = zlib.compressobj()
    for index, (strip, height) in enumerate(strips):
        if index == 0:
            _, width, channels = strip.shape
            stream.write(b"\x89PNG\r\n\x1a\n")
            chunk(b"IHDR", struct.pack(">IIBB3x", width, height, 8, _PNG_COLOUR_TYPES[channels]))
        # The last strip may be short. Each line starts with filter 0.
        lines = np.pad(strip, ((0, 0), (0, width - strip.shape[1]), (0, 0)), "edge")
        lines = np.pad(lines.reshape(len(lines), -1), ((0, 0), (1, 0)))
        chunk(b"IDAT", compressor.compress(lines.tobytes()))
    chunk(b"IDAT", compressor.flush())
    chunk(b"IEND", b"")

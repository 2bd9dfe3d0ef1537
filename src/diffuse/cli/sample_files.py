"""Writes a stream of samples to a folder, a grid or an array file, a batch at a time."""

import io
import itertools
import math
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
from etils import epath

from diffuse import captioning, pictures, pixels
from diffuse.errors import UserError
from diffuse.models import folders
from diffuse.utils import files
from diffuse.utils.progress import say

Batches = Iterable[tuple[np.ndarray, np.ndarray]]
"""Pairs of NHWC samples and their labels."""
NULL_CLASS = "no class"

_FORMATS = {".npy", ".npz", ".png"}
_OTHER_FORMATS = {".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".pdf", ".zip", ".pt"}
_PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # By number of channels.


class Contents(NamedTuple):
    """What a file says of its samples.

    Attributes:
        scale: The statistics of a float model's channels.
        show_classes: Whether a grid has its class below each image.
        prompts: In turn, they go beside the images of a folder or a .npz, or into a grid.
        stems: Each sample's path in a folder, with no ending. By default they are numbered.
    """

    scale: pictures.Scale | None = None
    is_latent: bool = False
    class_names: Sequence[str] = ()
    show_classes: bool = False
    prompts: Sequence[str] = ()
    stems: Sequence[str] = ()


def takes_floats(path: epath.Path) -> bool:
    """Whether the path stores the solver's output, and not pixels."""
    return path.suffix.lower() == ".npy"


def check(path: epath.Path) -> None:
    """Refuses a path that cannot take the samples."""
    if path.suffix.lower() in _OTHER_FORMATS:
        raise UserError(f"Samples cannot be {path.suffix}. Give a folder, .png, .npz or .npy.")
    if path.suffix.lower() not in _FORMATS:
        folders.check_unused(path)
    elif path.is_dir():
        raise UserError(f"{path} is a folder, but its name asks for a file. Choose another path.")


def write(path: epath.Path, batches: Batches, count: int, contents: Contents = Contents()) -> None:
    """Writes the `count` samples in the form that the path's ending asks for."""
    from diffuse.data.sources import solver_output

    suffix = path.suffix.lower()
    if suffix not in _FORMATS:
        with folders.filling(path) as folder:
            _write_folder(folder, batches, count, contents)
        return
    with files.replacing(path) as partial, partial.open("wb") as stream:
        if suffix == ".png":
            _write_grid(stream, _strips(batches, count, contents))
        elif suffix == ".npy":
            _write_npy(stream, batches, count)
            solver_output.write_record(stream, contents.scale, contents.is_latent)
        else:
            _write_npz(stream, batches, count, contents)
    if contents.scale and takes_floats(path):
        say(
            "note: A .npy holds the solver's output, in which each channel is standardised. For "
            "the data's own units, give --out a .npz or a folder."
        )


def _write_folder(folder: epath.Path, batches: Batches, count: int, contents: Contents) -> None:
    digits, prompts = max(6, len(str(count - 1))), contents.prompts
    for index, image in enumerate(_one_by_one(batches)):
        stem = contents.stems[index] if contents.stems else f"{index:0{digits}d}"
        (folder / stem).parent.mkdir(parents=True, exist_ok=True)
        _write_image(folder, stem, image)
        if prompts:
            line = captioning.on_one_line(prompts[index % len(prompts)]) + "\n"
            (folder / f"{stem}.txt").write_bytes(line.encode())


def _write_image(folder: epath.Path, stem: str, image: np.ndarray) -> None:
    if image.dtype == np.uint8 and image.shape[-1] in _PNG_COLOUR_TYPES:
        (folder / f"{stem}.png").write_bytes(pixels.as_png(image))
        return
    import tifffile  # Only what no PNG holds needs it.

    encoded, is_grey = io.BytesIO(), image.shape[-1] == 1
    values, planes = (image[..., 0], None) if is_grey else (image, "contig")
    tifffile.imwrite(
        encoded, values, photometric="minisblack", planarconfig=planes, software=pixels.SAMPLE_MARK
    )
    (folder / f"{stem}.tif").write_bytes(encoded.getvalue())


def _one_by_one(batches: Batches) -> Iterator[np.ndarray]:
    return itertools.chain.from_iterable(samples for samples, _ in batches)


def _write_npy(stream: IO[bytes], batches: Batches, count: int) -> None:
    for index, (samples, _) in enumerate(batches):
        if index == 0:
            shape = (count, *samples.shape[1:])
            header = {"descr": samples.dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(stream, header)
        stream.write(samples.tobytes())


def _write_npz(stream: IO[bytes], batches: Batches, count: int, contents: Contents) -> None:
    all_labels: list[int] = []

    def keeping_labels() -> Batches:
        for samples, labels in batches:
            all_labels.extend(labels.tolist())
            yield samples, labels

    with zipfile.ZipFile(stream, "w") as archive:
        archive.comment = pixels.SAMPLE_MARK
        with archive.open("arr_0.npy", "w", force_zip64=True) as entry:
            _write_npy(entry, keeping_labels(), count)
        names = list(contents.class_names)
        names += [NULL_CLASS] if names and len(names) in all_labels else []
        small = {"arr_1": np.array(all_labels, np.int64), "layout": np.array("NHWC")}
        small["class_names"] = np.array(names, str)
        for key, texts in ("texts", contents.prompts), ("names", contents.stems):
            small |= {key: np.resize(np.array(texts, str), count)} if texts else {}
        for key, values in small.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                np.save(entry, values)


def _strips(batches: Batches, count: int, contents: Contents) -> Iterator[tuple[np.ndarray, int]]:
    """Yields a grid from the top down, a row of pictures at a time, with the whole's height."""
    scale, prompts = contents.scale, contents.prompts
    examples = itertools.chain.from_iterable(zip(*batch, strict=False) for batch in batches)
    first = next(examples)
    examples = itertools.chain([first], examples)
    columns, headings = math.ceil(math.sqrt(count)), None
    narrowest = captioning.NARROWEST if prompts else pixels.NAME_WIDTH
    if first[0].dtype != np.uint8:
        scale = scale or pictures.Scale.of(first[0])
        cards = pictures.cards(pictures.columns("sample", first[0][None], scale), narrowest)
        columns = cards.per_row(count)
        headings = cards.headings(columns)
    rows, captions = math.ceil(count / columns), itertools.cycle(prompts)
    for row in range(rows):
        images, labels = map(np.stack, zip(*itertools.islice(examples, columns), strict=True))
        if headings is not None:
            images = pictures.cards(pictures.columns("sample", images, scale), narrowest).images
        if contents.show_classes:
            images = pixels.with_class_names(images, labels, contents.class_names)
        if prompts:
            images = captioning.with_captions(images, [next(captions) for _ in images])
        strip = pixels.grid(images, columns)
        strip = strip if strip.shape[-1] <= 4 else pixels.displayable(strip)
        height = rows * (len(strip) - 1) + 1 + (0 if headings is None else len(headings))
        if headings is not None and not row:
            yield headings, height
        yield strip[min(row, 1) :], height  # Strips share their borders.


def _write_grid(stream: IO[bytes], strips: Iterable[tuple[np.ndarray, int]]) -> None:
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

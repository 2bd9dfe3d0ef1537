"""Turns examples into stored fields, and writes them as shards or as a `.npz`."""

import contextlib
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from etils import epath

from diffuse import kinds
from diffuse.data import shards, storage, threads
from diffuse.data.dataset import STANDARD_FIELDS, Dataset, Examples
from diffuse.data.sources import array_captions, array_pixels
from diffuse.errors import UserError
from diffuse.utils import files

if TYPE_CHECKING:
    from diffuse.diffusion.codecs import Codec

_NPZ_MARK = b"diffuse prepare "


class Encoder:
    """Reads examples on many threads, and runs the networks on one."""

    def __init__(
        self,
        dataset: Dataset,
        codec: "Codec | None",
        features: Callable[[np.ndarray], Any] | None,
        keep_pixels: bool | None,
        batch_size: int,
    ) -> None:
        self._dataset, self._codec, self._features = dataset, codec, features
        self._batch_size = min(batch_size, len(dataset))
        self._fields: list[dict[str, Any]] = []
        stored = dataset.info.fields
        if codec or features or keep_pixels:
            dataset.read([], fields=["image"])  # Refuses data that has only latents.
        has_latents = codec is not None or "mean" in stored
        wants_pixels = codec is None if keep_pixels is None else keep_pixels
        self.keeps_pixels = "image" in stored and (wants_pixels or not has_latents)
        replaced = (("mean", "std") if codec else ()) + (("features",) if features else ())
        self._copied = [field for field in stored if field not in replaced]

    def encode(self, span: range, flips: bool, num_workers: int | None) -> Iterator[list[Examples]]:
        """Yields each batch as a list of views: as it is and, with `flips`, mirrored."""

        def read(indices: range) -> list[Examples]:
            batch = self._dataset.read(indices, fields=self._copied)
            if not flips:
                return [batch]
            if set(batch) == {"image", "label"}:  # Saves decoding the files a second time.
                return [batch, batch | {"image": batch["image"][:, :, ::-1]}]
            return [batch, self._dataset.read(indices, fields=self._copied, flipped=True)]

        groups = threads.chunks(span.start, span.stop, self._batch_size)
        for views in threads.ordered_map(read, groups, num_workers):
            yield [self._encode(view) for view in views]

    def fields(self) -> list[dict[str, Any]]:
        """Describes a record."""
        if not self._fields:  # An earlier call wrote every shard, and stopped before the manifest.
            self._encode(self._dataset.read([0], fields=self._copied))
        return self._fields

    def _encode(self, batch: Examples) -> Examples:
        count, made = len(batch["label"]), {}
        if self._codec or self._features:
            # Filling up the last batch spares the networks a second compilation.
            images = batch["image"][np.arange(self._batch_size) % count]
        if self._codec:
            mean, std = self._codec.encode(images)  # type: ignore[arg-type]
            made["mean"] = np.asarray(mean, np.float32)
            if std is not None:
                made["std"] = np.asarray(std, np.float32)
        if self._features:
            with np.errstate(over="ignore"):
                made["features"] = np.asarray(self._features(images)).astype(np.float16)
        for field, values in made.items():
            if not np.isfinite(values).all():
                raise UserError(
                    f"The network gave a {field!r} that is not finite. Check its weights."
                )
        batch = batch | {field: values[:count] for field, values in made.items()}
        if not self.keeps_pixels:
            batch.pop("image", None)
        self._fields = _describe(batch)
        return batch


def _describe(batch: Examples) -> list[dict[str, Any]]:
    return [
        {"name": name, "dtype": values.dtype.name, "shape": list(values.shape[1:])}
        for name, values in batch.items()
    ]


def write_shard(path: epath.Path, batches: Iterable[list[Examples]]) -> None:
    write_records(path, (record for views in batches for record in _records(views)))


def _records(views: list[Examples]) -> Iterator[bytes]:
    shape = len(views[0]["label"]), len(views)
    records = np.empty(shape, shards.record_type(_describe(views[0])))
    for column, view in enumerate(views):
        for field, values in view.items():
            records[field][:, column] = values
    return (record.tobytes() for record in records.ravel())


def write_records(path: epath.Path, records: Iterable[bytes]) -> None:
    from array_record.python.array_record_module import ArrayRecordWriter

    with _local_then_moved(path) as local:
        # One record to a chunk gives random access. Latents and features hardly compress.
        writer = ArrayRecordWriter(local, "group_size:1,uncompressed,max_parallelism:1")
        try:
            for record in records:
                with _as_os_error(path):
                    writer.write(record)
        finally:
            with _as_os_error(path):
                writer.close()


@contextlib.contextmanager
def _as_os_error(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # How ArrayRecord reports a full disk.
        raise OSError(f"Cannot write {path}: {error}") from error


@contextlib.contextmanager
def _local_then_moved(path: epath.Path) -> Iterator[str]:
    """Yields a local name, since ArrayRecord and zipfile cannot write to object stores."""
    with files.replacing(path) as partial:
        if files.is_remote(path):
            with tempfile.TemporaryDirectory() as folder:
                yield f"{folder}/file"
                epath.Path(f"{folder}/file").copy(partial)
        else:
            yield os.fspath(partial)
            # Resuming trusts any shard that has its final name, even after a power cut.
            with open(partial, "rb+") as file:
                os.fsync(file.fileno())


def npz_fingerprint(path: epath.Path) -> str | None:
    """Returns what an earlier `.npz` was made from. Refuses a file that is someone's own."""
    if not path.exists():
        return None
    with (
        contextlib.suppress(zipfile.BadZipFile, IsADirectoryError),
        storage.open_binary(path) as file,
    ):
        if (comment := zipfile.ZipFile(file).comment).startswith(_NPZ_MARK):
            return comment.removeprefix(_NPZ_MARK).decode()
    raise UserError(f"{path} exists and is not prepared data. Delete it, or choose another name.")


def write_npz(dataset: Dataset, path: epath.Path) -> None:
    """Streams the images into the archive, uncompressed so that they can be read in place."""
    info, npy = dataset.info, np.lib.format
    shape = len(dataset), *info.image_shape
    labels = np.empty(len(dataset), np.int32)
    small = {"labels": labels, "class_names": np.array(info.class_names, str)}
    first = dataset.read([0], fields=[f for f in info.fields if f not in ("label", "text")])
    if info.mask_ids_vary:
        small["mask_ids_vary"] = np.array(True)
    if isinstance(info.kind, kinds.Image) and array_pixels.likely_layouts(shape) != {"NHWC"}:
        small["layout"] = np.array("NHWC")
    with _local_then_moved(path) as local, zipfile.ZipFile(local, "w") as archive:
        archive.comment = _NPZ_MARK + info.fingerprint.encode()
        for field, values in first.items():
            key = f"{field}s" if field in STANDARD_FIELDS else field
            with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                sizes = len(dataset), *values.shape[1:]
                header = {"descr": values.dtype.str, "fortran_order": False, "shape": sizes}
                npy.write_array_header_1_0(file, header)
                for span in threads.chunks(0, len(dataset), 32):
                    batch = dataset.read(span, fields=[field, "label"])
                    file.write(batch[field].tobytes())
                    labels[span.start : span.stop] = batch["label"]
        if dataset.captions:
            with archive.open("texts.npy", "w", force_zip64=True) as file:
                array_captions.write(dataset.captions, file)
        for key, values in small.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                npy.write_array(file, values)

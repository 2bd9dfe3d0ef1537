"""What the scores need to know of a set of examples, the files that hold it, and their cache."""

import contextlib
import dataclasses
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import filelock
import numpy as np
from etils import epath

from diffuse.data.dataset import digest
from diffuse.errors import UserError
from diffuse.pictures import Scale
from diffuse.pretrained.features import inception
from diffuse.pretrained.features.extractors import Provenance
from diffuse.scores.frechet import Moments, MomentStream
from diffuse.utils import files
from diffuse.utils.progress import say, warn
from diffuse.utils.trees import Json

FORMAT_VERSION = 1
# zipfile takes a garbled header for encryption or an unknown method, which are RuntimeErrors.
DAMAGE = (ValueError, KeyError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
# The key of the JSON description. The arrays beside it have pytorch-fid's and ADM's names.
_RECORD = "diffuse"

Arrays = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Statistics:
    """One side of a comparison, after the extractor.

    Attributes:
        pooled: The moments of the main features.
        spatial: The moments of sFID's features.
        features: Rows of the main features, for the scores that moments cannot give.
        inception_score: The set's own score, if the extractor has a classifier.
        provenance: What made the features. Other tools' files do not say.
        image_size: An example's shape without its channels, if known.
        convention: For another tool's Inception statistics, the resize that their layout implies.
        images_file: An ADM reference batch, whose images stand in for `features`.
        origin: What to call this side in messages.
        split: The part of their source that the examples were, if that is recorded.
    """

    pooled: Moments
    spatial: Moments | None = None
    features: np.ndarray | None = None
    inception_score: float | None = None
    provenance: Provenance | None = None
    image_size: tuple[int, ...] | None = None
    convention: str | None = None
    images_file: str | None = None
    origin: str = "the images"
    split: str | None = None

    @property
    def fingerprint(self) -> str:
        """Changes with any number that a score reads."""
        moments = [part for part in (self.pooled, self.spatial) if part]
        arrays = [array for part in moments for array in (part.mean, part.covariance)]
        return digest(*arrays, self.features, self.pooled.count, self.inception_score)

    @property
    def noun(self) -> str:
        return "images" if self.image_size is None or len(self.image_size) == 2 else "examples"

    @classmethod
    def of_features(cls, features: np.ndarray, origin: str = "the features") -> "Statistics":
        if features.dtype.kind not in "fiu" or len(features) < 2 or features.shape[1] == 0:
            raise UserError(
                f"{origin} holds {features.dtype} {features.shape}. Features are numbers, "
                "with a row for each of at least 2 images."
            )
        _check_finite(features, origin)
        return cls(MomentStream.over(features), features=features, origin=origin)

    @classmethod
    def from_arrays(cls, arrays: Arrays, origin: str) -> "Statistics":
        record: Json = {}
        if _RECORD in arrays:
            record = json.loads(np.asarray(arrays[_RECORD]).item())
            files.check_format_version(record, FORMAT_VERSION, origin)

        def moments(suffix: str) -> Moments:
            mean, sigma = (arrays[key + suffix].astype(np.float64) for key in ("mu", "sigma"))
            if mean.ndim != 1 or sigma.shape != 2 * mean.shape:
                raise ValueError(f"its mean has shape {mean.shape}, its covariance {sigma.shape}")
            _check_finite(mean + sigma, origin)
            return Moments(mean, sigma, record.get("count"))

        found = cls(moments(""), moments("_s") if "mu_s" in arrays else None, origin=origin)
        if not record:
            layout = "adm" if found.spatial else "pytorch-fid"
            return dataclasses.replace(
                found,
                convention=layout if len(found.pooled.mean) == inception.WIDTH else None,
                images_file=origin if "arr_0" in arrays else None,
            )
        if (features := arrays.get("features")) is not None:
            _check_finite(features, origin)
        return dataclasses.replace(
            found,
            features=features,
            inception_score=record["inception_score"],
            provenance=record["provenance"] and _provenance(**record["provenance"]),
            image_size=None if record["image_size"] is None else tuple(record["image_size"]),
            convention=record["convention"],
            split=record.get("split"),
        )

    def to_arrays(self) -> dict[str, Any]:
        made = dataclasses.asdict(self.provenance) if self.provenance else None
        record = {
            "format_version": FORMAT_VERSION,
            "count": self.pooled.count,
            "inception_score": self.inception_score,
            "provenance": made and {key: x for key, x in made.items() if x is not None},
            "image_size": self.image_size,
            "convention": self.convention,
            "split": self.split,
        }
        return {
            _RECORD: json.dumps(record),
            "mu": self.pooled.mean,
            "sigma": self.pooled.covariance,
            "mu_s": self.spatial and self.spatial.mean,
            "sigma_s": self.spatial and self.spatial.covariance,
            "features": self.features,
        }

    def save(self, path: epath.PathLike, images: np.ndarray | None = None) -> None:
        """Writes an `.npz` that pytorch-fid reads, as does ADM's evaluator if it has `images`."""
        _write(path, self.to_arrays() | {"arr_0": images})


def read_statistics(path: epath.PathLike, *, features: bool = True) -> Statistics | None:
    """Reads saved statistics or, with `features`, a 2-D `.npy`. Anything else gives None."""
    file, name = files.absolute(path), os.fspath(path)
    if file.suffix.lower() not in (".npy", ".npz") or not file.exists() or file.is_dir():
        return None
    try:
        with file.open("rb") as stream:
            is_archive = stream.read(2) == b"PK"
            stream.seek(0)
            if is_archive:
                arrays = np.load(stream)
                has_moments = "mu" in arrays or "sigma" in arrays
                return Statistics.from_arrays(_checked(arrays), name) if has_moments else None
            # Only the header is read, since a file of images may be larger than memory.
            npy = np.lib.format
            is_short = npy.read_magic(stream) == (1, 0)
            shape = (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(stream)[
                0
            ]
            stream.seek(0)
            is_features = features and len(shape) == 2
            return Statistics.of_features(np.load(stream), name) if is_features else None
    except UserError:
        raise
    except DAMAGE as error:
        raise UserError(f"{name} is damaged or incomplete ({error}). Make it again.") from error


def cached(name: str, compute: Callable[[], Arrays], keys: tuple[str, ...]) -> Arrays:
    """Returns arrays from the user's cache. An entry that is damaged or lacks a key is rebuilt."""
    path, lock = files.cache_dir("statistics") / f"{name}.npz", files.cache_dir("locks") / name
    with contextlib.ExitStack() as stack:
        # Of a sweep's points that need the same entry, one computes it and the rest wait.
        with contextlib.suppress(OSError, NotImplementedError):
            if not files.is_remote(lock):
                stack.enter_context(filelock.FileLock(lock))
        try:
            if path.exists():
                with path.open("rb") as stream, np.load(stream) as arrays:
                    return {key: arrays[key] for key in {*keys, *_checked(arrays)}}
        except Exception:  # zipfile and NumPy raise many types for garbled bytes.
            say(f"Replacing the damaged cache entry {path}.")
        entry = {key: x for key, x in compute().items() if x is not None}
        try:
            _write(path, entry)
        except OSError as error:
            warn(f"The statistics were not cached ({error}). Set DIFFUSE_CACHE elsewhere.")
        return entry


def cached_numbers(name: str, compute: Callable[[], list[float]]) -> list[float]:
    return cached(name, lambda: {"numbers": np.array(compute())}, ("numbers",))["numbers"].tolist()


def _write(path: epath.PathLike, arrays: Arrays) -> None:
    with files.replacing(path) as partial, partial.open("wb") as stream:
        np.savez(stream, **{name: x for name, x in arrays.items() if x is not None})


def _checked(arrays: Any) -> Arrays:
    """NumPy does not reach an array's checksum if its header is garbled."""
    if damaged := arrays.zip.testzip():
        raise ValueError(f"{damaged} does not match its checksum")
    return arrays


def _provenance(scale: list[list[float]] | None = None, **fields: str) -> Provenance:
    return Provenance(**fields, scale=Scale(*map(tuple, scale)) if scale else None)


def _check_finite(values: np.ndarray, origin: str) -> None:
    if not np.isfinite(values).all():
        raise UserError(f"{origin} holds NaN or infinite values. Make it again.")

"""What the scores need to know of a set of images, and the files that hold it."""

import dataclasses
import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from etils import epath

from diffuse.data.dataset import digest
from diffuse.errors import UserError
from diffuse.pictures import Scale
from diffuse.pretrained import inception
from diffuse.pretrained.extractors import Provenance
from diffuse.scores.moments import Moments, MomentStream
from diffuse.utils import files
from diffuse.utils.trees import Json

FORMAT_VERSION = 1
# The key of the JSON description. The arrays beside it have pytorch-fid's and ADM's names.
_RECORD = "diffuse"
# zipfile takes a garbled header for encryption or an unknown method, which are RuntimeErrors.
_DAMAGE = (ValueError, KeyError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


@dataclasses.dataclass(frozen=True)
class Statistics:
    """One side of a comparison, after the extractor.

    Attributes:
        pooled: The moments of the main features.
        spatial: The moments of sFID's features.
        features: Rows of the main features, for the scores that moments cannot give.
        inception_score: The set's own score, if the extractor has a classifier.
        provenance: What made the features. Other tools' files do not say.
        image_size: The height and width of the images, if known.
        convention: For another tool's Inception statistics, the resize that their layout implies.
        images_file: An ADM reference batch, whose images stand in for `features`.
        origin: What to call this side in messages.
        split: The part of their source that the images were, if that is recorded.
    """

    pooled: Moments
    spatial: Moments | None = None
    features: np.ndarray | None = None
    inception_score: float | None = None
    provenance: Provenance | None = None
    image_size: tuple[int, int] | None = None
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

    @classmethod
    def of_features(cls, features: np.ndarray, origin: str = "the features") -> "Statistics":
        if features.dtype.kind not in "fiu" or len(features) < 2 or features.shape[1] == 0:
            raise UserError(
                f"{origin} holds {features.dtype} {features.shape}. Features are numbers, "
                "with a row for each of at least 2 images."
            )
        _check_finite(features, origin)
        return cls(MomentStream.over(features), features=features, origin=origin)

    def save(self, path: epath.PathLike, images: np.ndarray | None = None) -> None:
        """Writes an `.npz` that pytorch-fid reads, as does ADM's evaluator if it has `images`."""
        record = {
            "format_version": FORMAT_VERSION,
            "count": self.pooled.count,
            "inception_score": self.inception_score,
            "provenance": self.provenance and _as_record(self.provenance),
            "image_size": self.image_size,
            "convention": self.convention,
            "split": self.split,
        }
        arrays: dict[str, Any] = {
            _RECORD: json.dumps(record),
            "mu": self.pooled.mean,
            "sigma": self.pooled.covariance,
            "mu_s": self.spatial and self.spatial.mean,
            "sigma_s": self.spatial and self.spatial.covariance,
            "features": self.features,
            "arr_0": images,
        }
        with files.replacing(path) as partial, partial.open("wb") as stream:
            np.savez(stream, **{name: x for name, x in arrays.items() if x is not None})


def read_statistics(path: epath.PathLike) -> Statistics | None:
    """Reads saved statistics or a 2-D `.npy` of features. For anything else it returns `None`."""
    file, name = files.absolute(path), os.fspath(path)
    suffix = file.suffix.lower()
    if suffix not in (".npy", ".npz") or not file.exists() or file.is_dir():
        return None
    try:
        with file.open("rb") as stream:
            if stream.read(2) == b"PK":
                stream.seek(0)
                arrays = np.load(stream)
                if "mu" not in arrays and "sigma" not in arrays:
                    return None
                # NumPy does not reach an array's checksum if its header is garbled.
                if damaged := arrays.zip.testzip():
                    raise ValueError(f"{damaged} does not match its checksum")
                return _from_arrays(arrays, name)
            stream.seek(0)
            if len(_npy_shape(stream)) != 2:
                return None
            stream.seek(0)
            return Statistics.of_features(np.load(stream), name)
    except UserError:
        raise
    except _DAMAGE as error:
        raise UserError(f"{name} is damaged or incomplete ({error}). Make it again.") from error


def _npy_shape(stream: IO[bytes]) -> tuple[int, ...]:
    """Reads only the header, since a file of images may be larger than memory."""
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)[0]
    return np.lib.format.read_array_header_2_0(stream)[0]


def _from_arrays(arrays: Mapping[str, np.ndarray], origin: str) -> Statistics:
    record: Json = {}
    if _RECORD in arrays:
        record = json.loads(arrays[_RECORD].item())
        files.check_format_version(record, FORMAT_VERSION, origin)

    def moments(suffix: str) -> Moments:
        mean, covariance = (arrays[key + suffix].astype(np.float64) for key in ("mu", "sigma"))
        if mean.ndim != 1 or covariance.shape != 2 * mean.shape:
            raise ValueError(f"its mean has shape {mean.shape}, its covariance {covariance.shape}")
        _check_finite(mean + covariance, origin)
        return Moments(mean, covariance, record.get("count"))

    pooled, spatial = moments(""), moments("_s") if "mu_s" in arrays else None
    if not record:
        layout = "adm" if spatial else "pytorch-fid"
        return Statistics(
            pooled,
            spatial,
            convention=layout if len(pooled.mean) == inception.WIDTH else None,
            images_file=origin if "arr_0" in arrays else None,
            origin=origin,
        )
    if (features := arrays.get("features")) is not None:
        _check_finite(features, origin)
    return Statistics(
        pooled,
        spatial,
        features=features,
        inception_score=record["inception_score"],
        provenance=record["provenance"] and _provenance(record["provenance"]),
        image_size=record["image_size"] and tuple(record["image_size"]),
        convention=record["convention"],
        origin=origin,
        split=record.get("split"),
    )


def _as_record(provenance: Provenance) -> Json:
    """Only float data has a scale, so that the first release reads the files of any other."""
    return {key: x for key, x in dataclasses.asdict(provenance).items() if x is not None}


def _provenance(record: Json) -> Provenance:
    scale = Scale(*map(tuple, record["scale"])) if "scale" in record else None
    return dataclasses.replace(Provenance(**record), scale=scale)


def _check_finite(values: np.ndarray, origin: str) -> None:
    if not np.isfinite(values).all():
        raise UserError(f"{origin} holds NaN or infinite values. Make it again.")

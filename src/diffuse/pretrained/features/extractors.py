"""The networks whose features the scores compare, behind one interface."""

import dataclasses
import functools
import os
import re
from typing import Protocol

import jax
import numpy as np

from diffuse.errors import UserError, suggest
from diffuse.nn.mesh import over_local_devices
from diffuse.pictures import Scale
from diffuse.pretrained import dinov2, frozen_weights, hub, pinning, resizing, torch_file
from diffuse.pretrained.features import inception
from diffuse.utils import files

INCEPTION_URL = (
    "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
    "pt_inception-2015-12-05-6726825d.pth"
)
INCEPTION_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
_NAMES = ("inception", "dinov2", *dinov2.SHORT_NAMES, "pixels")
_WEIGHT_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors")


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What made a set of features. Two are equal when weights and preprocessing agree.

    Attributes:
        name: The features' name in results.
        spec: What `open_extractor` takes to make them again.
        scale: For float data, the statistics that standardised each channel.
    """

    name: str = dataclasses.field(compare=False)
    spec: str = dataclasses.field(compare=False)
    weights_sha256: str
    preprocessing: str
    scale: Scale | None = None

    def __str__(self) -> str:
        weights = f", weights {self.weights_sha256[:8]}" if self.weights_sha256 else ""
        floats = ", standardised floats" if self.scale else ""
        return f"{self.name} ({self.preprocessing} resize{weights}{floats})"


class Extractor(Protocol):
    """Maps uint8 NHWC images to named (N, width) arrays. Weights load when first needed."""

    @property
    def provenance(self) -> Provenance: ...

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names that a call returns: `pooled`, and perhaps `spatial` and `logits`."""

    def width(self, channels: int) -> int:
        """The width of the `pooled` features, known without loading the weights."""

    def __call__(self, images: np.ndarray) -> dict[str, np.ndarray]: ...


def open_extractor(spec: str) -> Extractor:
    """Checks a description of features and returns its extractor, without any download.

    Args:
        spec: `inception` or its weight file, optionally with `@adm` or `@pytorch-fid`; `dinov2`
            (ViT-L/14 at 224 pixels); any DINOv2 as `NAME_OR_FOLDER[@PIXELS]`; or `pixels[@SIDE]`.
    """
    source, option = spec, None
    if not files.absolute(spec).exists() and (parts := re.fullmatch(r"(.+)@([\w-]+)", spec)):
        source, option = parts[1], parts[2]
    path = files.absolute(source)
    is_file = source not in _NAMES and path.exists() and not path.is_dir()
    if source == "inception" or is_file:
        if option is not None and option not in inception.CONVENTIONS:
            known = suggest(option, inception.CONVENTIONS)
            raise UserError(f"Inception has no resize convention {option!r}. {known}")
        return Inception(os.fspath(path) if is_file else None, option)
    if option is not None and not (option.isdecimal() and int(option) > 0):
        raise UserError(f"The size after @ in {spec!r} must be a number of pixels, such as 56.")
    if source == "pixels":
        return PixelFeatures(int(option or 8))
    if source.endswith(_WEIGHT_SUFFIXES) and not path.is_dir():
        raise UserError(f"There is no weight file {source}. Check the path.")
    parsed = dinov2.Spec.parse(
        f"{'dinov2-large' if source == 'dinov2' else source}@{option or 224}"
    )
    if "/" not in parsed.source and not path.is_dir():
        raise UserError(f"There are no features or folder {source!r}. {suggest(source, _NAMES)}")
    return ClassToken(parsed)


def frechet_name(provenance: Provenance | None) -> str:
    """Returns `fid` for the canonical Inception weights, and else `fd_<features>`."""
    if provenance is None:
        return "fd"
    return "fid" if provenance.weights_sha256 == INCEPTION_SHA256 else f"fd_{provenance.name}"


@dataclasses.dataclass(frozen=True)
class Inception:
    """Inception's features.

    Attributes:
        file: Weights in pytorch-fid's layout. By default the canonical ones are downloaded.
        convention: The resize. If unset it is that of the saved statistics in use, or else ADM's.
    """

    file: str | None = None
    convention: str | None = None

    @functools.cached_property
    def provenance(self) -> Provenance:
        digest = pinning.digest_file(files.absolute(self.file)) if self.file else INCEPTION_SHA256
        convention = self.convention or "adm"
        return Provenance(
            "inception", f"{self.file or 'inception'}@{convention}", digest, convention
        )

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("pooled", "spatial", *(["logits"] if "classifier" in self._weights.tree else []))

    def width(self, channels: int) -> int:
        return inception.WIDTH

    def __call__(self, images: np.ndarray) -> dict[str, np.ndarray]:
        resizing.check_colour_or_grey(images)
        x = inception.prepare(over_local_devices(images), self.provenance.preprocessing)
        with frozen_weights.full_precision():
            return jax.device_get(inception.forward(self._weights.beside(x), x))

    @property
    def _weights(self) -> frozen_weights.Replicated:
        return _inception_weights(self.file, self.provenance.weights_sha256)


# Shared, so that following a file's convention does not load the weights again.
@functools.lru_cache(maxsize=1)
def _inception_weights(file: str | None, sha256: str) -> frozen_weights.Replicated:
    otherwise = (
        "Fetch that file elsewhere and give its path as the features, in place of `inception`."
    )
    path = file or hub.fetch(INCEPTION_URL, sha256, otherwise=otherwise)
    tensors = torch_file.read(path)
    try:
        return frozen_weights.Replicated(inception.arrange(tensors))
    except KeyError as error:
        raise UserError(
            f"{path} is not Inception in pytorch-fid's layout: it lacks {error}. "
            "For DINOv2, give the model's folder."
        ) from error


@dataclasses.dataclass(frozen=True)
class ClassToken:
    """DINOv2's class token after Pillow's bicubic resize, as in FD-DINOv2 (arXiv 2306.04675)."""

    spec: dinov2.Spec

    @functools.cached_property
    def provenance(self) -> Provenance:
        spec, digest = self.spec, self._network.digest
        return Provenance(
            spec.name, f"{spec.source}@{spec.pixels}", digest, f"bicubic-{spec.pixels}"
        )

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("pooled",)

    def width(self, channels: int) -> int:
        return self.spec.width()

    def __call__(self, images: np.ndarray) -> dict[str, np.ndarray]:
        batch = resizing.with_pillow(images, self.spec.pixels)
        with frozen_weights.full_precision():
            return {"pooled": np.asarray(self._network(over_local_devices(batch))[0])}

    @functools.cached_property
    def _network(self) -> dinov2.Dinov2:
        return dinov2.Dinov2(self.spec)


@dataclasses.dataclass(frozen=True)
class PixelFeatures:
    """The image itself in [0, 1], averaged down to `side` × `side`. It needs no weights.

    Attributes:
        scale: With it the images are floats, and each channel is standardised instead.
    """

    side: int = 8
    scale: Scale | None = None

    @property
    def provenance(self) -> Provenance:
        side = self.side
        return Provenance(f"pixels_{side}", f"pixels@{side}", "", f"area-{side}", self.scale)

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("pooled",)

    def width(self, channels: int) -> int:
        return self.side**2 * channels

    def __call__(self, images: np.ndarray) -> dict[str, np.ndarray]:
        rows, columns = (resizing.area(n, self.side).astype(np.float32) for n in images.shape[1:3])
        x = self.scale.standardised(images) if self.scale else images / np.float32(255)
        planes = np.ascontiguousarray(x.transpose(0, 3, 1, 2), np.float32)
        return {"pooled": (rows @ planes @ columns.T).reshape(len(images), -1)}

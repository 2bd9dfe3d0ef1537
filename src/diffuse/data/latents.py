"""Runs an autoencoder or DINOv2 for `prepare`, and checks stored latents against a codec."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from diffuse.data import threads
from diffuse.data.dataset import Dataset, DatasetInfo, Examples
from diffuse.errors import UserError
from diffuse.pretrained import hub, pinning
from diffuse.utils.trees import Json

if TYPE_CHECKING:
    from diffuse.diffusion.codecs import Codec

_Codec = TypeVar("_Codec")
_LATENTS = "latents_sha256"
# Stored latents are unscaled, and a recipe stays the same when a codec moves or is pinned.
_NOT_IN_RECIPE = ("source", "scaling_factor", _LATENTS, *pinning.KEYS)


@dataclasses.dataclass
class Encoder:
    """Turns examples into what is stored. The arguments are those of `prepare`."""

    dataset: Dataset
    codec: "Codec | None"
    codec_description: Json | None
    features: Callable[[np.ndarray], Any] | None
    features_name: str | None
    keep_pixels: bool | None
    batch_size: int
    num_workers: int | None

    def __post_init__(self) -> None:
        codec, features, info = self.codec, self.features, self.dataset.info
        if (codec is None) != (self.codec_description is None):
            raise ValueError("Pass codec and codec_description together.")
        if (features is None) != (self.features_name is None):
            raise ValueError("Pass features and features_name together.")
        if info.floats and features:
            raise UserError("DINOv2 reads 8-bit images. Leave out --floats, or --features.")
        if codec:
            check_reads(info, codec)
            codec.latent_shape(info.image_shape)
        if codec or features or self.keep_pixels:
            self.dataset.read([], fields=["image"])  # Refuses data that has only latents.
        self.batch_size = min(self.batch_size, len(self.dataset))
        self.is_plain = not (codec or features or info.codec or info.features)
        has_latents = codec is not None or "mean" in info.fields
        wants_pixels = codec is None if self.keep_pixels is None else self.keep_pixels
        self.keep_pixels = "image" in info.fields and (wants_pixels or not has_latents)
        replaced = (("mean", "std") if codec else ()) + (("features",) if features else ())
        self._copied = [field for field in info.fields if field not in replaced]

    def identity(self) -> Json:
        """Returns the manifest's hashes and probe of the networks, which loads them."""
        info, codec, description = self.dataset.info, self.codec, self.codec_description
        sha256 = getattr(pinning.pinned(self.features), "sha256", info.features_sha256)
        return {
            "codec": record(description, codec) if description else info.codec,
            "codec_probe": probe(codec, info.image_shape) if codec else info.codec_probe,
            "features_sha256": sha256,
        }

    def batches(self, span: range, flips: bool) -> Iterator[list[Examples]]:
        """Yields each batch as a list of views: as it is and, with `flips`, mirrored.

        It reads on many threads, and runs the networks on one.
        """

        def read(indices: range) -> list[Examples]:
            batch = self.dataset.read(indices, fields=self._copied)
            if not flips:
                return [batch]
            if set(batch) == {"image", "label"}:  # Saves decoding the files a second time.
                return [batch, batch | {"image": batch["image"][:, :, ::-1]}]
            return [batch, self.dataset.read(indices, fields=self._copied, flipped=True)]

        groups = threads.chunks(span.start, span.stop, self.batch_size)
        for views in threads.ordered_map(read, groups, self.num_workers):
            yield [self._encode(view) for view in views]

    def _encode(self, batch: Examples) -> Examples:
        count, made = len(batch["label"]), {}
        if self.codec or self.features:
            # Padding the last batch spares the networks a second compilation.
            images: Any = batch["image"][np.arange(self.batch_size) % count]
        if self.codec:
            mean, std = self.codec.encode(images)
            made["mean"] = np.asarray(mean, np.float32)
            if std is not None:
                made["std"] = np.asarray(std, np.float32)
        if self.features:
            with np.errstate(over="ignore"):
                made["features"] = np.asarray(self.features(images)).astype(np.float16)
        for field, values in made.items():
            # An empty patch's mean is NaN. Damaged weights would show in the std too.
            may_have_gaps = field == "mean" and "std" in made and self.dataset.info.floats
            if (np.isinf(values) if may_have_gaps else ~np.isfinite(values)).any():
                raise UserError(
                    f"The network gave a {field!r} that is not finite. Check its weights."
                )
            batch = batch | {field: values[:count]}
        return {f: values for f, values in batch.items() if f != "image" or self.keep_pixels}


def check_reads(info: DatasetInfo, codec: "Codec") -> None:
    """Refuses data that an autoencoder is not for."""
    from diffuse.diffusion.codecs import Fitted, is_float  # Reading data alone needs no JAX.

    if info.floats and not is_float(codec):
        raise UserError(
            f"This autoencoder reads 8-bit images, and {info.name} is read as floats. Leave it "
            "out, or train one on this data, with --cfg=vae:fields, vae:volumes or the like."
        )
    if is_float(codec) and not info.floats:
        raise UserError(
            f"This autoencoder reads floats, and {info.name} is read as 8 bits. Set "
            "train_ds.floats=True, or give `diffuse prepare` --floats."
        )
    if isinstance(codec, Fitted):
        codec.check_data(info.name, info.kind, info.has_missing)


def check_codec(
    info: DatasetInfo, codec_description: Json | None, codec: "Codec | None" = None
) -> None:
    """Refuses latents that another codec made. Data without latents suits every codec.

    Args:
        info: Of the data.
        codec_description: Of the config's codec, or `None` for a model that works on pixels.
            Its `source` is a location, and may differ from the one that the data records.
        codec: If given, it must have the encoder that made the latents. Without it, any two
            codecs of one type pass for each other.
    """
    if info.codec is None or (codec_description is None and "image" in info.fields):
        return
    stored, wanted = without_locations(info.codec), without_locations(codec_description)
    if wanted is None:
        raise UserError(
            f"{info.name} holds only latents, and the config has no codec. Set the codec that "
            f"made them, {info.codec}, or use the original images."
        )
    differences = [
        f"{key} is {stored.get(key)!r} in the data and {wanted.get(key)!r} in the config"
        for key in sorted(stored.keys() | wanted.keys())
        if stored.get(key) != wanted.get(key)
    ]
    if codec and codec_description and not differences:
        source, first_source = codec_description.get("source"), info.codec.get("source")
        has_moved = source != first_source
        # Stored latents need no download of the codec that they name.
        with hub.allow_downloads(has_moved):
            if (has_moved or isinstance(codec, pinning.Pinnable)) and not _made(codec, info):
                first = first_source if has_moved else "it"
                differences = [f"{source} does not encode as {first} did"]
    if differences:
        raise UserError(
            f"{info.name} was prepared with another codec: {'; '.join(differences)}. Use that "
            "codec, or prepare the images again with this one."
        )


def record(codec_description: Json, codec: Any) -> Json:
    """Returns what prepared data stores of the codec that makes its latents."""
    if not isinstance(codec, pinning.Pinnable):
        return codec_description
    fields: Any = codec.pinned()
    pin = {key: value for key in pinning.KEYS if (value := getattr(fields, key, None))}
    return codec_description | pin | {_LATENTS: fields.encoder_hash()}


def as_prepared(info: DatasetInfo, codec: _Codec) -> _Codec:
    """Gives a codec on the hub the pin that it had when it made the data's latents."""
    stored, fields = info.codec or {}, getattr(codec, "__dict__", {})
    is_same = all(fields.get(key) == stored.get(key) for key in ("source", "scaling_factor"))
    if not (isinstance(codec, pinning.Pinnable) and is_same and stored.get("revision")):
        return codec
    pin = {key: stored[key] for key in pinning.KEYS if key in stored}
    return codec if codec.sha256 else dataclasses.replace(codec, **pin)


def _made(codec: Any, info: DatasetInfo) -> bool:
    if stored := (info.codec or {}).get(_LATENTS):
        return codec.encoder_hash() == stored
    return agree(probe(codec, info.image_shape), info.codec_probe)


def without_locations(description: Any) -> Any:
    if isinstance(description, dict):
        return {k: without_locations(v) for k, v in description.items() if k not in _NOT_IN_RECIPE}
    return json.loads(json.dumps(description))


def probe(codec: "Codec", image_shape: tuple[int, ...]) -> list[float]:
    """Returns some of the latents of a fixed pattern. Stored shards rely on it never changing."""
    pattern = np.arange(math.prod(image_shape)) * 37 % 251
    image: Any = pattern.astype(np.uint8).reshape(1, *image_shape)
    mean = np.nan_to_num(np.asarray(codec.encode(image)[0], np.float64)).ravel()
    return mean[np.linspace(0, mean.size - 1, 32).astype(int)].round(4).tolist()


def agree(first: Sequence[float], second: Sequence[float]) -> bool:
    """Compares two probes, leaving room for the rounding of another device."""
    if len(first) != len(second):
        return False
    return bool(np.linalg.norm(np.subtract(first, second)) <= 0.03 * np.linalg.norm(second))

"""Tells whether stored latents belong to a codec, even after its weights have moved."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from diffuse.data.dataset import DatasetInfo
from diffuse.errors import UserError
from diffuse.pretrained import hub, pinning

if TYPE_CHECKING:
    from diffuse.diffusion.codecs import Codec

_Codec = TypeVar("_Codec")
_LATENTS = "latents_sha256"
# Stored latents are unscaled, and recipes were made before codecs had pins.
_NOT_IN_RECIPE = ("source", "scaling_factor", _LATENTS, *pinning.KEYS)


def check_codec(
    info: DatasetInfo, codec_description: dict[str, Any] | None, codec: "Codec | None" = None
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


def record(codec_description: dict[str, Any], codec: Any) -> dict[str, Any]:
    """Returns what prepared data stores of the codec that makes its latents."""
    if not isinstance(codec, pinning.Pinnable):
        return codec_description
    fields: Any = codec.pinned()
    pin = {key: value for key in pinning.KEYS if (value := getattr(fields, key, None))}
    return codec_description | pin | {_LATENTS: fields.encoder_hash()}


def as_prepared(info: DatasetInfo, codec: _Codec) -> _Codec:
    """Gives a codec on the hub the pin that it had when it made the data's latents."""
    stored, own = info.codec or {}, getattr(codec, "__dict__", {})
    is_same = all(own.get(key) == stored.get(key) for key in ("source", "scaling_factor"))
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
    mean = np.asarray(codec.encode(image)[0], np.float64).ravel()
    return mean[np.linspace(0, mean.size - 1, 32).astype(int)].round(4).tolist()


def agree(first: Sequence[float], second: Sequence[float]) -> bool:
    """Compares two probes, leaving room for the rounding of another device."""
    if len(first) != len(second):
        return False
    return bool(np.linalg.norm(np.subtract(first, second)) <= 0.03 * np.linalg.norm(second))

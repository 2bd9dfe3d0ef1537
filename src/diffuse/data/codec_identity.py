"""Tells whether stored latents belong to a codec, even after its weights have moved."""

import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from diffuse.data.dataset import DatasetInfo
from diffuse.errors import UserError

if TYPE_CHECKING:
    from diffuse.diffusion.codecs import Codec


def check_codec(
    info: DatasetInfo, codec_description: dict[str, Any] | None, codec: "Codec | None" = None
) -> None:
    """Refuses latents that another codec made. Data without latents suits every codec.

    Args:
        info: Of the data.
        codec_description: Of the config's codec, or `None` for a model that works on pixels.
            Its `source` is a location, and may differ from the one that the data records.
        codec: If given and the sources differ, it encodes one image, to show that it has the
            same weights. Without it, any two codecs of one type pass for each other.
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
        if source != first_source and not agree(probe(codec, info.image_shape), info.codec_probe):
            differences = [f"{source} does not encode as {first_source} did"]
    if differences:
        raise UserError(
            f"{info.name} was prepared with another codec: {'; '.join(differences)}. Use that "
            "codec, or prepare the images again with this one."
        )


def without_locations(description: Any) -> Any:
    if isinstance(description, dict):
        return {k: without_locations(v) for k, v in description.items() if k != "source"}
    return json.loads(json.dumps(description))


def probe(codec: "Codec", image_shape: tuple[int, int, int]) -> list[float]:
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

"""Opens the two sides of a comparison alike: at one size, and both as bytes or both as floats."""

from collections.abc import Callable
from typing import TypeVar, Unpack

import numpy as np

from diffuse.data import Dataset
from diffuse.data.dataset import FloatDataError, evenly_spaced
from diffuse.errors import UserError
from diffuse.pictures import Scale
from diffuse.progress import say
from diffuse.scores.comparability import float_scale, holds_floats
from diffuse.scores.reference import Reading, Reference, open_reference, open_side
from diffuse.scores.statistics import Statistics

_Opened = TypeVar("_Opened")
_LOOKED_AT, _LARGEST_LIKELY_RATIO = 32, 10


def open_sides(
    real_spec: str, fake_spec: str | None, split: str, **options: Unpack[Reading]
) -> tuple[Reference, Dataset | Statistics | None]:
    """Without `floats`, the real side decides: it is float data if it cannot be pictures."""
    is_forced = options.pop("floats", False)

    def open_fake(floats: bool) -> Dataset | Statistics | None:
        reading: Reading = {**options, "floats": floats}
        return None if fake_spec is None else open_side(fake_spec, **reading)

    def open_real(floats: bool) -> Reference:
        reading: Reading = {**options, "floats": floats}
        # The real images are read as a model that made these samples would have seen them.
        if isinstance(fake, Dataset):
            height, width, channels = fake.info.image_shape
            reading |= {"image_size": (height, width), "channels": channels}
        elif fake is not None and options.get("image_size") is None:
            reading["image_size"] = fake.image_size
        return open_reference(real_spec, split=split, **reading)

    fake = _as_bytes_or_floats(open_fake, is_forced)
    real = _as_bytes_or_floats(open_real, is_forced)
    if not isinstance(fake, Dataset):
        return real, fake
    if fake.info.floats and not holds_floats(real.images):
        fix = (
            "If both are in the same units, add --floats. Else save the samples as uint8"
            if isinstance(real.images, Dataset)
            else "Give the real data itself, or statistics that were saved with --floats"
        )
        raise UserError(
            f"The range of {fake_spec} is not that of pictures, and {real_spec} is not read as "
            f"floats. {fix}."
        )
    if holds_floats(real.images):
        could_be_pictures = not fake.info.floats
        fake = open_fake(True) if could_be_pictures else fake
        assert isinstance(fake, Dataset)
        _check_units(float_scale(real.images), fake, could_be_pictures)
    return real, fake


def _as_bytes_or_floats(opened: Callable[[bool], _Opened], floats: bool) -> _Opened:
    try:
        return opened(floats)
    except FloatDataError:
        if floats:
            raise
    return opened(True)


def _check_units(scale: Scale, fake: Dataset, could_be_pictures: bool) -> None:
    rows = evenly_spaced(min(_LOOKED_AT, len(fake)), len(fake))
    some, name = fake.read(rows, fields=["image"])["image"], fake.info.name
    if some.shape[-1] != len(scale.mean):
        raise UserError(
            f"{name} has {some.shape[-1]} channels, and the real data has {len(scale.mean)}. "
            "Give samples of the same kind."
        )
    if could_be_pictures and (some == np.rint(some)).all():
        raise UserError(
            f"{name} holds whole numbers, as pictures do, and the real side is float data. If "
            "both are in the same units, add --floats."
        )
    own = Scale.of(scale.standardised(some))
    ratio = np.array([np.abs(own.mean), own.std, np.reciprocal(own.std)]).max(axis=0)
    if ratio.max() > _LARGEST_LIKELY_RATIO:
        say(
            f"warning: Channel {ratio.argmax()} of {name} is far from the real data in mean or "
            "std. Are the units the same? `diffuse sample` writes the data's units to a .npz, and "
            "not to a .npy."
        )

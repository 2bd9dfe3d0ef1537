"""Decides whether two sets of features may be compared, and what to warn of when they are."""

import dataclasses
from collections.abc import Sequence

from diffuse.data import Dataset
from diffuse.errors import UserError
from diffuse.pictures import Scale
from diffuse.pretrained.extractors import (
    Extractor,
    Inception,
    PixelFeatures,
    Provenance,
    frechet_name,
)
from diffuse.scores.spectra import scale_of
from diffuse.scores.statistics import Statistics

_ENOUGH_FOR_MOMENTS = 10_000
_ENOUGH_FOR_THE_REST = 1000


def follow_convention(extractor: Extractor, saved: Sequence[Statistics]) -> Extractor:
    """Gives Inception the resize of saved statistics, unless the user chose one."""
    if isinstance(extractor, Inception) and extractor.convention is None:
        for statistics in saved:
            made = statistics.provenance
            recorded = made.preprocessing if made and made.name == "inception" else None
            if convention := recorded or statistics.convention:
                return dataclasses.replace(extractor, convention=convention)
    return extractor


def follow_scale(extractor: Extractor, real: Dataset | Statistics) -> Extractor:
    """For float data, has both sides standardised by the real side's channel statistics."""
    if not holds_floats(real):
        return extractor
    return dataclasses.replace(check_reads_floats(extractor), scale=float_scale(real))


def float_scale(side: Dataset | Statistics) -> Scale:
    if isinstance(side, Dataset):
        return scale_of(side)
    assert side.provenance and side.provenance.scale
    return side.provenance.scale


def holds_floats(side: Dataset | Statistics | None) -> bool:
    if isinstance(side, Dataset):
        return side.info.floats
    return bool(side and side.provenance and side.provenance.scale)


def check_reads_floats(extractor: Extractor) -> PixelFeatures:
    if not isinstance(extractor, PixelFeatures):
        raise UserError(
            "Inception and DINOv2 read 8-bit pictures, and this is float data. Use the features "
            "`pixels` or `pixels@SIDE` (--features, or aux.features in a config)."
        )
    return extractor


def check_recorded(sides: Sequence[Dataset | Statistics]) -> None:
    """Where the user names no features, refuses sides that leave it open whether they agree."""
    saved = [side for side in sides if isinstance(side, Statistics)]
    unknown = [side for side in saved if not (side.provenance or side.convention)]
    if 0 < len(unknown) < len(sides):
        raise UserError(
            f"{unknown[0].origin} does not record what made its features. Say so with --features, "
            "such as --features=inception."
        )
    resizes = {
        side.provenance.preprocessing if side.provenance else side.convention for side in saved
    }
    if len(resizes) > 1 and any(side.convention == "pytorch-fid" for side in saved):
        raise UserError(
            "One side has pytorch-fid's layout, and the other was made another way. If both used "
            "ADM's resize, add --features=inception@adm. Otherwise give the images themselves."
        )


def check_provenance(statistics: Statistics, other: Provenance) -> list[str]:
    """Refuses statistics known not to come from `other`, and says what is assumed of others."""
    made, origin, implied = statistics.provenance, statistics.origin, statistics.convention
    if made is not None:
        if made.scale != other.scale:
            cause = "float data, standardised by its own statistics" if made.scale else "8-bit data"
            raise UserError(
                f"{origin} was saved from {cause}, and the other side is not read that way. Give "
                "the samples themselves, in the real data's form."
            )
        if made != other:
            raise UserError(
                f"{origin} was made with {made}, and the other side uses {other}. Score with the "
                f"features {made.spec}, or save the statistics again."
            )
        return []
    if implied is None or frechet_name(other) != "fid":
        warnings = [f"{origin} does not record its extractor. It is taken to be {other}."]
    else:
        warnings = []
    if implied is not None and other.name != "inception":
        raise UserError(
            f"{origin} holds Inception statistics, and the other side uses {other}. Score with "
            "the features `inception`, or give the real images."
        )
    if implied is not None and implied != other.preprocessing:
        # Several tools write a bare mu and sigma, so there the user may know better.
        if implied == "adm":
            raise UserError(
                f"{origin} uses ADM's resize, and the other side uses {other}. "
                "Score with the features inception@adm."
            )
        warnings.append(f"{origin} has pytorch-fid's layout, and is taken to use ADM's resize.")
    return warnings


def check_width(statistics: Statistics, width: int) -> None:
    if len(statistics.pooled.mean) != width:
        raise UserError(
            f"The features of {statistics.origin} are {len(statistics.pooled.mean)} wide, and "
            f"the other side's are {width}. Use the same extractor and channels for both."
        )


def check_image_size(statistics: Statistics, size: Sequence[int] | None) -> None:
    if statistics.image_size and size and statistics.image_size != tuple(size):
        raise UserError(
            "The statistics of {} come from {}×{} pixels, and the other side has {}×{}. Use the "
            "same image size for both.".format(statistics.origin, *statistics.image_size, *size)
        )


def sample_size_warnings(counts: Sequence[int | None], width: int | None) -> list[str]:
    """Warns of too few images. `width` is that of the widest Fréchet distance, if there is one."""
    fewest = min((count for count in counts if count is not None), default=None)
    if fewest is None:
        return []
    if width is not None and fewest <= width:
        return [
            f"{fewest} images are too few for {width} features: the covariance is singular, and "
            "the Fréchet distance is mostly bias. Compare it only at the same counts."
        ]
    if width is not None and fewest < _ENOUGH_FOR_MOMENTS:
        return [
            f"{fewest} images are too few for a published Fréchet distance, which uses 50,000. "
            "It is biased upwards, so compare it only at the same counts."
        ]
    if fewest < _ENOUGH_FOR_THE_REST:
        return [
            f"{fewest} images are too few for steady scores. Use {_ENOUGH_FOR_THE_REST} or more."
        ]
    return []

"""Decodes every image once, so that a bad file cannot turn up hours into a run."""

import dataclasses
import hashlib
import io
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from diffuse.data import account, decoding, floats, masks, ranges, threads, tiff
from diffuse.data.dataset import KEEP_FLOATS, Captions, FloatDataError, Query
from diffuse.errors import UserError
from diffuse.utils.progress import Progress, warn

# After one bad file the check goes on a little, so that they need not be mended one at a time.
_SECONDS_TO_FIND_MORE = 3.0


@dataclasses.dataclass(frozen=True, eq=False)
class ImageFiles:
    """Encoded images by index.

    Attributes:
        read: Returns the bytes of one file.
        name: Says which file that is, for messages.
        stamp: Changes whenever the files may have.
        left_out: A message for each image that was dropped before this point.
        read_mask: Returns the bytes of an image's mask, for data that has masks.
        read_source: Returns the bytes of its paired image, if those were asked for.
        source_name: Says which file that is, where the image's name does not.
        vectors: A float32 row for each image, if those were asked for.
        faults: By index, why an image has no vector.
        captions: If those were asked for, and are there.
        paths: Of each image inside its folder or archive.
    """

    read: Callable[[int], bytes]
    name: Callable[[int], str]
    labels: np.ndarray
    class_names: tuple[str, ...]
    stamp: str
    left_out: Sequence[str] = ()
    read_mask: Callable[[int], bytes] | None = None
    read_source: Callable[[int], bytes] | None = None
    source_name: Callable[[int], str] = lambda _: ""
    vectors: np.ndarray | None = None
    faults: Mapping[int, str] = dataclasses.field(default_factory=dict)
    captions: Captions | None = None
    paths: Sequence[str] | None = None
    custom: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def mask(self, row: int, query: Query) -> masks.Mask:
        assert self.read_mask
        if not query.is_image:
            return masks.Mask(masks.as_ids(np.load(io.BytesIO(self.read_mask(row)))), False)
        return masks.read(self.read_mask(row), as_classes="mask" in query.extra_fields)

    def name_of(self, field: str, row: int) -> str:
        if field == "image":
            return self.name(row)
        own = self.source_name(row) if field == "source" else ""
        return f"{own and f'{own}, '}the {field} of {self.name(row)}"


class _Tally(TypedDict):
    """Some images: how many, the first one's name, and the extremes of their values."""

    count: int
    first: str
    low: float
    high: float


class Pictures(TypedDict):
    """The files of one field. `depths` and `dark` are keyed by the value of white.

    `channels` and `sizes` name the first file that has each.
    """

    channels: dict[str, str]
    sizes: dict[str, str]
    depths: dict[str, _Tally]
    dark: dict[str, _Tally]
    warnings: dict[str, _Tally]
    losses: dict[str, _Tally]


class Survey(TypedDict):
    """Plain JSON, for the cache. `turns` has the orientation that a row's partner takes over."""

    content: str
    unreadable: list[tuple[int, str]]
    fields: dict[str, Pictures]
    mask_ids_vary: bool
    turns: dict[str, dict[str, int]]


class _Finding(NamedTuple):
    content: bytes
    facts: dict[str, decoding.Facts]
    is_renumbered: bool
    palette: dict[int, bytes]
    turns: dict[str, int]


def take(images: ImageFiles, query: Query) -> Survey:
    readers = {"image": images.read} | (
        {"source": images.read_source} if images.read_source else {}
    )
    fields = {
        f: Pictures(channels={}, sizes={}, depths={}, dark={}, warnings={}, losses={})
        for f in readers
    }
    found = Survey(content="", unreadable=[], fields=fields, mask_ids_vary=False, turns={})
    palette: dict[int, bytes] = {}

    def look_at(row: int) -> _Finding | str:
        hashed, is_renumbered, colours = hashlib.sha256(), False, {}
        facts: dict[str, decoding.Facts] = {}
        turns: dict[str, int] = {}

        def line_up(field: str, data: bytes, size: tuple[int, ...]) -> int:
            turns[field] = _turn(images.read(row), facts["image"].size, data, size, query)
            return turns[field]

        try:
            for field, read in readers.items():
                data, seen = read(row), fields[field]["depths"].get("255")
                if query.floats:
                    facts[field] = floats.decode(data, query)[1]
                else:
                    is_range_full = seen is not None and (seen["low"], seen["high"]) == (0, 255)
                    facts[field] = decoding.inspect(data, quick=is_range_full)
                hashed.update(data)
                if field == "source" and line_up(field, data, facts[field].size) != 1:
                    hashed.update(b"turned")
                if facts[field].was_misread:  # What was made from wrong pixels must not be reused.
                    hashed.update(b"read again")
            if images.read_mask:
                field = "mask"
                data = images.read_mask(row)
                ids, is_renumbered = images.mask(row, query)
                hashed.update(tiff.upright(ids, line_up(field, data, ids.shape)).tobytes())
                colours = decoding.palette(data)
            return _Finding(hashed.digest(), facts, is_renumbered, colours, turns)
        except Exception as error:  # Damaged files raise errors of almost every type.
            return complaint(images.name_of(field, row), error)

    count, done, deadline, content = len(images.labels), 0, math.inf, hashlib.sha256()
    with Progress("Checking images", count) as progress, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        groups = threads.chunks(0, count, 32)
        for findings in threads.ordered_map(lambda rows: [look_at(r) for r in rows], groups):
            for row, finding in enumerate(findings, done):
                if isinstance(finding, str):
                    found["unreadable"].append((row, finding))
                    continue
                content.update(finding.content)
                for field, facts in finding.facts.items():
                    _add(fields[field], facts, images.name_of(field, row))
                for field, turn in finding.turns.items():
                    if turn != 1:
                        found["turns"].setdefault(field, {})[str(row)] = turn
                # A PNG optimiser gives each file a palette of its own.
                clashes = [palette.setdefault(n, rgb) != rgb for n, rgb in finding.palette.items()]
                found["mask_ids_vary"] |= finding.is_renumbered or any(clashes)
            done += len(findings)
            progress.update(done)
            if found["unreadable"] and not query.skip_errors:
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_FIND_MORE)
                if time.monotonic() > deadline:
                    raise refusal([message for _, message in found["unreadable"]])
    found["content"] = content.hexdigest()
    return found


def _turn(
    image: bytes, image_size: tuple[int, int], partner: bytes, size: tuple[int, ...], query: Query
) -> int:
    """Returns the EXIF orientation that lines a mask or paired image up with its image."""
    turn = 1 if query.turn_masks is False else decoding.orientation(image)
    if turn not in range(2, 9) or decoding.orientation(partner) != 1:
        turn = 1
    elif turn >= 5 and size[0] != size[1]:  # The size tells which way up it was made.
        turn = 1 if size == image_size else turn
    elif query.turn_masks is None:
        raise ValueError(
            f"the image has the EXIF orientation {turn}, and this has none. If it was made from "
            f"the stored pixels, set {account.option('turn_masks', True)}. If from the upright "
            "picture, set it to False"
        )
    if (size[::-1] if turn >= 5 else size) != image_size:
        raise ValueError(f"it is {_shown(size)}, and the image is {_shown(image_size)}")
    return turn


def _add(found: Pictures, facts: decoding.Facts, name: str) -> None:
    def count_in(tallies: dict[str, _Tally], key: str) -> None:
        tally = tallies.setdefault(key, _Tally(count=0, first=name, low=math.inf, high=-math.inf))
        tally["count"] += 1
        tally["low"], tally["high"] = min(tally["low"], facts.low), max(tally["high"], facts.high)

    found["channels"].setdefault(str(facts.channels), name)
    if len(found["sizes"]) < 2:
        found["sizes"].setdefault(_shown(facts.size), name)
    count_in(found["depths"], str(facts.white))
    if ranges.is_dark(facts.high, facts.white):
        count_in(found["dark"], str(facts.white))
    for warning in facts.warnings:
        count_in(found["warnings"], warning)
    for loss in facts.losses:
        count_in(found["losses"], loss)


def review(found: Survey, query: Query) -> dict[str, dict[float, float]]:
    """Refuses files that would lose their meaning. Returns each field's `whites`, for `decode`."""
    for pictures in found["fields"].values():
        for loss, tally in pictures["losses"].items() if query.channels is None else ():
            raise UserError(
                f"{_which(tally)} has {loss}, and only the first would be read. "
                + ("Save a file for each" if query.floats else KEEP_FLOATS)
                + f". To take the first 1 or 3 channels, set {account.option('channels', 1)}."
            )
        for warning, tally in pictures["warnings"].items():
            warn(f"{_which(tally)} {warning}.")
        depths = pictures["depths"]
        for tally in depths.values() if query.floats else ():
            ranges.check_float32_resolves(_which(tally), tally["low"], tally["high"])
        if query.floats and not query.white and "255" in depths and len(depths) > 1:
            raise UserError(
                f"{' and '.join(map(_which, depths.values()))} differ in bit depth, and floats "
                "are never rescaled. Save all in one type. If they are in the same units, state "
                f"their common white, as in {account.option('white', 65535)}."
            )
    whites = {
        field: {} if query.floats else _whites(found, field, query) for field in found["fields"]
    }
    query.account.values = " and ".join(
        account.float_range(tally["low"], tally["high"])
        if query.floats
        else account.value_range(
            tally["low"], tally["high"], 0, whites["image"].get(int(own), int(own))
        )
        for own, tally in found["fields"]["image"]["depths"].items()
    )
    return whites


def _whites(found: Survey, field: str, query: Query) -> dict[float, float]:
    pictures, whites = found["fields"][field], dict[float, float]()
    are_bytes = all(set(each["depths"]) == {"255"} for each in found["fields"].values())
    for key, tally in pictures["depths"].items():
        own, dark = int(key), pictures["dark"].get(key)
        is_all = dark is not None and dark["count"] == tally["count"]
        # Beside deeper or darker files, the stated white is not meant for ordinary photos.
        if query.white and (own != 255 or is_all or (are_bytes and not _is_any_dark(found))):
            whites[own] = query.white
        # A dark 8-bit photo is a night scene. One hot pixel makes a 12-bit file look bright.
        elif dark and (is_all or (own > 255 and 2 * dark["count"] >= tally["count"])):
            whites[own] = ranges.white_of_dark(
                _which(dark), dark["low"], dark["high"], own, is_all=is_all
            )
    return {own: float(white) for own, white in whites.items() if white != own}


def _is_any_dark(found: Survey) -> bool:
    return any(each["dark"] == each["depths"] for each in found["fields"].values())


def _shown(size: tuple[int, ...]) -> str:
    return "x".join(map(str, size))


def _which(tally: _Tally) -> str:
    return tally["first"] + (f" (and {tally['count'] - 1:,} more)" * (tally["count"] > 1))


def complaint(name: str, error: Exception) -> str:
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return f"Cannot read {name}: {reason.rstrip('.')}."


def listing(problems: Sequence[str], most: int = 10) -> str:
    more = [f"… and {len(problems) - most} more."] if len(problems) > most else []
    return "\n".join([*problems[:most], *more])


def skip_or_refuse(problems: Sequence[str], query: Query) -> None:
    if problems and not query.skip_errors:
        raise refusal(problems)
    if problems:
        warn(f"Skipped {len(problems)} of the images.\n{listing(problems)}")


def refusal(problems: Sequence[str]) -> UserError:
    # The cache keeps only the text of each problem.
    kind = FloatDataError if any(KEEP_FLOATS in problem for problem in problems) else UserError
    return kind(
        f"{listing(problems)}\nRepair or remove such images, or leave them out with "
        "--on_error=skip (in a config, the data's on_error field)."
    )

"""Decodes every image once, so that a bad file cannot turn up hours into a run."""

import dataclasses
import hashlib
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from diffuse.data import account, decoding, floats, masks, threads
from diffuse.data.dataset import KEEP_FLOATS, Captions, FloatDataError, Query
from diffuse.errors import UserError
from diffuse.progress import Progress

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

    def mask(self, row: int, query: Query) -> masks.Mask:
        assert self.read_mask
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
    doubts: dict[str, _Tally]


class Survey(TypedDict):
    """Plain JSON, for the cache."""

    content: str
    unreadable: list[tuple[int, str]]
    fields: dict[str, Pictures]
    mask_ids_vary: bool


class _Finding(NamedTuple):
    content: bytes
    facts: dict[str, decoding.Facts]
    is_renumbered: bool
    palette: dict[int, bytes]


def take(images: ImageFiles, query: Query) -> Survey:
    readers = {"image": images.read} | (
        {"source": images.read_source} if images.read_source else {}
    )
    fields = {f: Pictures(channels={}, sizes={}, depths={}, dark={}, doubts={}) for f in readers}
    found = Survey(content="", unreadable=[], fields=fields, mask_ids_vary=False)
    palette: dict[int, bytes] = {}

    def look_at(row: int) -> _Finding | str:
        hashed, facts, is_renumbered, colours = hashlib.sha256(), {}, False, {}
        try:
            for field, read in readers.items():
                data, seen = read(row), fields[field]["depths"].get("255")
                if query.floats:
                    facts[field] = floats.decode(data)[1]
                else:
                    is_range_full = seen is not None and (seen["low"], seen["high"]) == (0, 255)
                    facts[field] = decoding.inspect(data, quick=is_range_full)
                _check_size(facts[field].size, facts["image"].size)
                hashed.update(data)
                if facts[field].was_misread:  # What was made from wrong pixels must not be reused.
                    hashed.update(b"read again")
            if images.read_mask:
                field = "mask"
                data = images.read_mask(row)
                ids, is_renumbered = masks.read(data, as_classes="mask" in query.extra_fields)
                _check_size(ids.shape, facts["image"].size)
                hashed.update(ids.tobytes())
                colours = decoding.palette(data)
            return _Finding(hashed.digest(), facts, is_renumbered, colours)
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


def _check_size(size: tuple[int, ...], image_size: tuple[int, int]) -> None:
    if size != image_size:
        raise ValueError("it is {}x{}, and the image is {}x{}".format(*size, *image_size))


def _add(found: Pictures, facts: decoding.Facts, name: str) -> None:
    def count_in(tallies: dict[str, _Tally], key: str) -> None:
        tally = tallies.setdefault(key, _Tally(count=0, first=name, low=math.inf, high=-math.inf))
        tally["count"] += 1
        tally["low"], tally["high"] = min(tally["low"], facts.low), max(tally["high"], facts.high)

    found["channels"].setdefault(str(facts.channels), name)
    if len(found["sizes"]) < 2:
        found["sizes"].setdefault("{}x{}".format(*facts.size), name)
    count_in(found["depths"], str(facts.white))
    if account.is_dark(facts.high, 0, facts.white):
        count_in(found["dark"], str(facts.white))
    for doubt in facts.doubts:
        count_in(found["doubts"], doubt)


def report(found: Survey, query: Query) -> None:
    def which(tally: _Tally) -> str:
        return tally["first"] + (f" (and {tally['count'] - 1:,} more)" * (tally["count"] > 1))

    query.account.values = " and ".join(
        account.float_range(tally["low"], tally["high"])
        if query.floats
        else account.value_range(tally["low"], tally["high"], 0, int(white))
        for white, tally in found["fields"]["image"]["depths"].items()
    )
    for pictures in found["fields"].values():
        depths = pictures["depths"]
        if query.floats and len(depths) > 1:
            kinds = " and ".join(map(which, depths.values()))
            account.warn(f"{kinds} differ in bit depth, and no values are rescaled to match.")
        for white, tally in () if query.floats else pictures["dark"].items():
            # Among 8-bit photos a dark one is a night scene. In 16 bits it is likely a 12-bit one.
            if int(white) > 255 or tally["count"] == depths[white]["count"]:
                account.warn_of_darkness(which(tally), tally["high"], int(white))
        for doubt, tally in pictures["doubts"].items():
            account.warn(f"{which(tally)} {doubt}.")


def complaint(name: str, error: Exception) -> str:
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return f"Cannot read {name}: {reason.rstrip('.')}."


def listing(problems: Sequence[str], most: int = 10) -> str:
    more = [f"… and {len(problems) - most} more."] if len(problems) > most else []
    return "\n".join([*problems[:most], *more])


def refusal(problems: Sequence[str]) -> UserError:
    # The cache keeps only the text of each problem.
    kind = FloatDataError if any(KEEP_FLOATS in problem for problem in problems) else UserError
    return kind(
        f"{listing(problems)}\nRepair or remove such images, or leave them out with "
        "--on_error=skip (in a config, the data's on_error field)."
    )

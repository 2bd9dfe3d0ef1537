"""Decodes every image once, so that a bad file cannot turn up hours into a run."""

import dataclasses
import hashlib
import math
import time
import warnings
from collections.abc import Callable, Sequence
from typing import TypedDict

import numpy as np

from diffuse.data import account, decoding, masks, threads
from diffuse.data.dataset import Query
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
    """

    read: Callable[[int], bytes]
    name: Callable[[int], str]
    labels: np.ndarray
    class_names: tuple[str, ...]
    stamp: str
    left_out: Sequence[str] = ()
    read_mask: Callable[[int], bytes] | None = None

    def mask(self, row: int) -> np.ndarray:
        assert self.read_mask
        return masks.decode(self.read_mask(row))


class _Tally(TypedDict):
    """Some images: how many, the first one's name, and the extremes of their values."""

    count: int
    first: str
    low: float
    high: float


class Survey(TypedDict):
    """Plain JSON, for the cache. `depths` and `dark` are keyed by the value of white."""

    content: str
    colour: bool
    sizes: dict[str, str]
    unreadable: list[tuple[int, str]]
    depths: dict[str, _Tally]
    dark: dict[str, _Tally]
    doubts: dict[str, _Tally]


def take(images: ImageFiles, query: Query) -> Survey:
    found = Survey(content="", colour=False, sizes={}, unreadable=[], depths={}, dark={}, doubts={})

    def look_at(row: int) -> tuple[bytes, decoding.Facts] | str:
        name, seen = images.name(row), found["depths"].get("255")
        try:
            data = images.read(row)
            is_range_full = seen is not None and (seen["low"], seen["high"]) == (0, 255)
            facts = decoding.inspect(data, quick=is_range_full)
            hashed = hashlib.sha256(data)
            if facts.was_misread:  # What was made from the wrong pixels must not be reused.
                hashed.update(b"read again")
            if images.read_mask:
                name = f"the mask of {name}"
                if (ids := images.mask(row)).shape != facts.size:
                    sizes = ("x".join(map(str, sides)) for sides in (ids.shape, facts.size))
                    raise ValueError("it is {}, and the image is {}".format(*sizes))
                hashed.update(ids.tobytes())
            return hashed.digest(), facts
        except Exception as error:  # Damaged files raise errors of almost every type.
            return complaint(name, error)

    count, done, deadline, content = len(images.labels), 0, math.inf, hashlib.sha256()
    with Progress("Checking images", count) as progress, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        groups = threads.chunks(0, count, 32)
        for findings in threads.ordered_map(lambda rows: [look_at(r) for r in rows], groups):
            for row, finding in enumerate(findings, done):
                if isinstance(finding, str):
                    found["unreadable"].append((row, finding))
                else:
                    content.update(finding[0])
                    _add(found, finding[1], images.name(row))
            done += len(findings)
            progress.update(done)
            if found["unreadable"] and not query.skip_errors:
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_FIND_MORE)
                if time.monotonic() > deadline:
                    raise refusal([message for _, message in found["unreadable"]])
    found["content"] = content.hexdigest()
    return found


def _add(found: Survey, facts: decoding.Facts, name: str) -> None:
    def count_in(tallies: dict[str, _Tally], key: str) -> None:
        tally = tallies.setdefault(key, _Tally(count=0, first=name, low=math.inf, high=-math.inf))
        tally["count"] += 1
        tally["low"], tally["high"] = min(tally["low"], facts.low), max(tally["high"], facts.high)

    found["colour"] |= facts.is_colour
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
        account.value_range(tally["low"], tally["high"], 0, int(white))
        for white, tally in found["depths"].items()
    )
    for white, tally in found["dark"].items():
        # Among 8-bit photos a dark one is a night scene. In 16 bits it is likely a 12-bit one.
        if int(white) > 255 or tally["count"] == found["depths"][white]["count"]:
            account.warn_of_darkness(which(tally), tally["high"], int(white))
    for doubt, tally in found["doubts"].items():
        account.warn(f"{which(tally)} {doubt}.")


def complaint(name: str, error: Exception) -> str:
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return f"Cannot read {name}: {reason.rstrip('.')}."


def listing(problems: Sequence[str], most: int = 10) -> str:
    more = [f"… and {len(problems) - most} more."] if len(problems) > most else []
    return "\n".join([*problems[:most], *more])


def refusal(problems: Sequence[str]) -> UserError:
    return UserError(
        f"{listing(problems)}\nRepair or remove such images, or leave them out with "
        "--on_error=skip (in a config, the data's on_error field)."
    )

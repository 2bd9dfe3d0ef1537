"""Tells the user what was understood of a source, and what in it was not read."""

import dataclasses
import posixpath
import re
from collections.abc import Iterable, Sequence

from diffuse.utils.progress import warn

_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)\b.*|desktop\.ini"
    r"|.*\.(md|rst|html|pdf|py|ipynb|sh|log|md5|sha256)",
    re.IGNORECASE,
)


@dataclasses.dataclass
class Account:
    """What a reader finds out that `DatasetInfo` does not keep.

    Attributes:
        split: The data's own name for the split that was read, if it has one.
        other_splits: The names of those that were not.
        values: The range of the stored values, and how it was scaled.
        unread: What the data holds for a condition that was not asked for.
        found_label_column: Whether the reader had what `label_column` names.
    """

    split: str = ""
    other_splits: Sequence[str] = ()
    values: str = "in 8 bits"
    unread: list[str] = dataclasses.field(default_factory=list)
    found_label_column: bool = False


def option(name: str, value: object = None) -> str:
    """Spells a setting of `open_dataset` for `diffuse prepare` and for a config."""
    flag, field = (f"--{name}", "True") if value is None else (f"--{name}={value}", value)
    return f"{flag} (in a config, train_ds.{name}={field})"


def some(names: Sequence[str], most: int = 5) -> str:
    """Lists the first few, on one line."""
    shown = [name if name.isprintable() else ascii(name) for name in names[:most]]
    return ", ".join(shown + ["…"] * (len(names) > most))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def warn_of_unread(kind: str, names: Sequence[str], where: object, hint: str = "") -> None:
    """For the columns, arrays and other parts that nothing takes."""
    if names:
        warn(f"Did not read {counted(len(names), kind)} of {where}: {some(names, 10)}.{hint}")


def is_paperwork(path: str) -> bool:
    return bool(_PAPERWORK.fullmatch(posixpath.basename(path)))


def warn_of_unread_files(paths: Iterable[str], where: str) -> None:
    """Names each of a few files. Of many with one ending, it names the first."""
    by_ending: dict[str, list[str]] = {}
    for path in sorted(paths):
        if not is_paperwork(path):
            by_ending.setdefault(posixpath.splitext(path)[1].lower(), []).append(path)
    kinds = [
        some(found) if len(found) <= 3 else f"{some(found[:1])} and {len(found) - 1:,} like it"
        for found in by_ending.values()
    ]
    if count := sum(map(len, by_ending.values())):
        warn(f"Did not read {counted(count, 'file')} of {where}: {some(kinds, 10)}.")


def value_range(low: float, high: float, black: float, white: float) -> str:
    scale = "" if (black, white) == (0, 255) else f" (black is {black:,g}, white {white:,g})"
    return f"{low:,g} to {high:,g}{scale}"


def float_range(low: float, high: float) -> str:
    return f"{low:,g} to {high:,g}, as float32"

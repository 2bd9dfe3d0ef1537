"""The readers' messages: what was not read, what cannot be, and the option that settles it."""

import posixpath
import re
from collections.abc import Iterable, Sequence

from diffuse.data.dataset import KEEP_FLOATS, FloatDataError
from diffuse.errors import UserError
from diffuse.utils.progress import warn

_DOCUMENTATION = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)\b.*|desktop\.ini"
    r"|.*\.(md|rst|html|pdf|py|ipynb|sh|log|md5|sha256)",
    re.IGNORECASE,
)


def option(name: str, value: object = None) -> str:
    """Spells a setting of `open_dataset` for `diffuse prepare` and for a config."""
    flag, field = (f"--{name}", "True") if value is None else (f"--{name}={value}", value)
    return f"{flag} (in a config, train_ds.{name}={field})"


def preview(names: Sequence[str], most: int = 5) -> str:
    """Lists the first few, on one line."""
    shown = [name if name.isprintable() else ascii(name) for name in names[:most]]
    return ", ".join(shown + ["…"] * (len(names) > most))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def warn_unread(noun: str, names: Sequence[str], where: object, hint: str = "") -> None:
    """For the columns, arrays and other parts that nothing takes."""
    if names:
        warn(f"Did not read {counted(len(names), noun)} of {where}: {preview(names, 10)}.{hint}")


def is_documentation(path: str) -> bool:
    return bool(_DOCUMENTATION.fullmatch(posixpath.basename(path)))


def warn_unread_files(paths: Iterable[str], where: str) -> None:
    """Names each of a few files. Of many with one ending, it names the first."""
    by_ending: dict[str, list[str]] = {}
    for path in sorted(paths):
        if not is_documentation(path):
            by_ending.setdefault(posixpath.splitext(path)[1].lower(), []).append(path)
    groups = [
        preview(found)
        if len(found) <= 3
        else f"{preview(found[:1])} and {len(found) - 1:,} like it"
        for found in by_ending.values()
    ]
    if count := sum(map(len, by_ending.values())):
        warn(f"Did not read {counted(count, 'file')} of {where}: {preview(groups, 10)}.")


def unreadable(name: str, error: Exception) -> str:
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return f"Cannot read {name}: {reason.rstrip('.')}."


def _listing(problems: Sequence[str], most: int = 10) -> str:
    more = [f"… and {len(problems) - most} more."] if len(problems) > most else []
    return "\n".join([*problems[:most], *more])


def refusal(problems: Sequence[str], noun: str = "image") -> UserError:
    # The cache keeps only the text of each problem.
    error = FloatDataError if any(KEEP_FLOATS in problem for problem in problems) else UserError
    return error(
        f"{_listing(problems)}\nRepair or remove such {noun}s, or leave them out with "
        "--on_error=skip (in a config, the data's on_error field)."
    )


def skip_or_refuse(problems: Sequence[str], *, skip: bool, noun: str = "image") -> None:
    if problems and not skip:
        raise refusal(problems, noun)
    if problems:
        warn(f"Skipped {len(problems)} of the {noun}s.\n{_listing(problems)}")

"""The times of a recording: their usual step, later ones, and their phase in the day and year."""

import datetime
from typing import Any

import numpy as np

DAY = 86_400.0
YEAR = 365.2425 * DAY
_SHORTEST_MONTH = 28 * DAY
_ONE_MONTH, _ONE_YEAR = np.timedelta64(1, "M"), np.timedelta64(1, "Y")


def are_dates(times: np.ndarray | None) -> bool:
    """NumPy's, or those of a climate model's calendar, which are objects."""
    return times is not None and times.dtype.kind in "MO"


def as_numbers(spans: np.ndarray) -> np.ndarray:
    """Returns differences of times: in seconds, or in the file's own units."""
    spans = spans.astype("timedelta64[us]") if spans.dtype == object else spans
    return spans / np.timedelta64(1, "s") if spans.dtype.kind == "m" else spans.astype(float)


def usual_step(times: np.ndarray, edges: np.ndarray) -> float | None:
    """Returns the median step within the unbroken runs that begin at `edges`."""
    steps = np.delete(as_numbers(np.diff(times)), edges[1:-1] - 1)
    return float(np.median(steps)) if len(steps) else None


def are_alike(step: float, other: float, *, in_seconds: bool) -> bool:
    return abs(step / other - 1) < (0.11 if in_seconds and step >= _SHORTEST_MONTH else 0.01)


def in_words(step: float, *, in_seconds: bool) -> str:
    units = {"day": DAY, "hour": 3600.0, "minute": 60.0, "second": 1.0}
    if not in_seconds:
        return f"{step:g}"
    unit = next((name for name, size in units.items() if step >= size), "second")
    return f"{step / units[unit]:g} {unit}{'s' * (step != units[unit])}"


def later(times: np.ndarray, step: float, leads: int) -> np.ndarray:
    """Returns the times of the next frames, as (times, leads). Months and years stay whole."""
    counts, months = np.arange(1, leads + 1), round(12 * step / YEAR)
    if times.dtype.kind not in "MmO":
        return times[:, None] + counts * step
    if times.dtype.kind == "m" or step < _SHORTEST_MONTH:
        spans = np.round(counts * step * 1e6).astype("timedelta64[us]")
        return times[:, None] + (spans.astype(object) if times.dtype == object else spans)
    if times.dtype == object:
        return np.array(
            [[_months_later(time, months * n) for n in counts.tolist()] for time in times]
        )
    firsts = times.astype("datetime64[M]")[:, None]
    into, reached = times[:, None] - firsts, firsts + months * counts * _ONE_MONTH
    last_day = (reached + _ONE_MONTH).astype(times.dtype) - np.timedelta64(1, "D")
    return np.minimum(reached + into, last_day + into % np.timedelta64(1, "D"))


def _months_later(time: Any, count: int) -> Any:
    years, month = divmod(time.month - 1 + count, 12)
    first = time.replace(year=time.year + years, month=month + 1, day=1)
    return first + datetime.timedelta(days=min(time.day, first.daysinmonth) - 1)


def phases(dates: np.ndarray) -> np.ndarray:
    """Returns the fractions of the day and of the year that have passed, along a new last axis."""
    if dates.dtype == object:
        firsts = [d.replace(month=1, day=1, hour=0, minute=0, second=0) for d in dates.flat]
        ends = np.reshape([first.replace(year=first.year + 1) for first in firsts], dates.shape)
        starts = np.reshape(firsts, dates.shape)
    else:
        years = dates.astype("datetime64[Y]")
        starts, ends = years.astype("datetime64[s]"), (years + _ONE_YEAR).astype("datetime64[s]")
    passed = as_numbers(dates - starts)
    return np.stack([passed % DAY / DAY, passed / as_numbers(ends - starts)], -1).astype("f4")

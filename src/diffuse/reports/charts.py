"""Charts, as the JSON figures that plotly.js draws."""

import collections
import html
import json
import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from diffuse.config.fields import all_keys, flattened, is_number, shortened_apart, shown
from diffuse.reports import ranking, tables
from diffuse.reports.ranking import Entry
from diffuse.reports.trials import COUNTS, Group, Trial
from diffuse.runs import metrics
from diffuse.utils.trees import Json

COLOURS = (
    *("#3366cc", "#e8710a", "#1e9e57", "#d93025", "#8e5bd0"),
    *("#12a5b5", "#d6569f", "#8c6239", "#a3a318", "#6b7280"),
)
_DASHES = ("solid", "dot", "dash", "dashdot")
_MOST_VALUES, _MOST_VALUES_OF_THE_REST, _MOST_FIELDS = 400, 50, 12
_NOT_CURVES = ("step", *COUNTS)


class Chart(NamedTuple):
    title: str
    figure: Json


def colour(index: int) -> str:
    """Past the list's end, the golden angle keeps neighbours' hues apart."""
    return COLOURS[index] if index < len(COLOURS) else f"hsl({index * 137.5 % 360:.0f}, 55%, 35%)"


def over_steps(trials: Sequence[Trial], labels: Sequence[str], leaders: int) -> dict[str, Chart]:
    """Returns a chart for each scalar, with a curve for each trial and way of measuring it.

    The trials after the first `leaders` have coarser curves.
    """
    traces: dict[str, list[Json]] = collections.defaultdict(list)
    for index, (trial, label) in enumerate(zip(trials, labels, strict=True)):
        most = _MOST_VALUES if index < leaders else _MOST_VALUES_OF_THE_REST
        for scalar, curves in _curves(trial).items():
            for number, (suffix, values) in enumerate(curves.items()):
                x, y = zip(*_thinned(sorted(values.items()), most), strict=True)
                is_alone = len(trials) == 1
                traces[scalar].append(
                    {
                        "name": _text(suffix if is_alone else f"{label} {suffix}".strip()),
                        "meta": index,
                        "x": x,
                        "y": y,
                        "mode": "lines+markers" if len(x) < 20 else "lines",
                        "showlegend": is_alone and len(curves) > 1,
                        "line": {
                            "color": colour(number if is_alone else index),
                            "dash": _DASHES[0 if is_alone else number % len(_DASHES)],
                            "width": 1.6,
                        },
                    }
                )
    return {
        scalar: Chart(scalar, _figure(found, {"title": {"text": "step"}, "rangemode": "tozero"}))
        for scalar, found in traces.items()
        if any(len(trace["x"]) > 1 or trace["showlegend"] for trace in found)
    }


def over_fields(group: Group) -> list[Chart]:
    """Returns the ranking scalar against each field that varies, with seeds as error bars."""
    scalar = ranking.criterion(group).name
    cohorts = ranking.cohorts(group, ranking.repeats(group))
    cohorts = [cohort for cohort in cohorts if cohort[0].score]
    found = [entry for cohort in cohorts for entry in cohort]
    paths = [
        path
        for path in all_keys(each.fields for each in found)
        if len({shown(each.fields[path]) for each in found if path in each.fields}) > 1
    ]
    if len(paths) > _MOST_FIELDS and not group.commands:
        return []  # Unrelated runs differ in so much that no one field explains a score.
    return [_over_field(scalar, path, paths, cohorts) for path in paths[:_MOST_FIELDS]]


def _over_field(scalar: str, path: str, paths: list[str], cohorts: list[list[Entry]]) -> Chart:
    """Only the first cohort's marks are full, and joined."""
    found = [each for cohort in cohorts for each in cohort if path in each.fields]
    leaders = set(map(id, cohorts[0]))
    values = [each.fields[path] for each in found]
    axis: Json = {"title": {"text": _text(path)}, "type": "category"}
    if is_numeric := all(is_number(value) and math.isfinite(value) for value in values):
        found.sort(key=lambda each: each.fields[path])
        axis["type"] = "log" if _is_wide(values, 8) else "linear"
        if len(set(values)) <= 8:
            axis |= {"tickvals": sorted(set(values)), "tickformat": "~g"}
    else:
        names = list(dict.fromkeys(map(shown, values)))
        ticks = (textwrap.wrap(name, 24) for name in shortened_apart(names, 24))
        axis |= {"tickvals": list(map(_text, names))}
        axis |= {"ticktext": ["<br>".join(map(_text, tick)) for tick in ticks]}

    others = [other for other in paths if other != path]
    lines = collections.defaultdict(list)
    for each in found:
        lines[tables.label(each.fields, others)].append(each)
    # The points of a random search have no other values in common, so nothing joins them.
    is_joined = len(lines) <= len(COLOURS) and len(lines) < len(found)
    traces = []
    for index, (name, members) in enumerate(lines.items() if is_joined else [("", found)]):
        for is_whole in (True, False):
            part = [m for m in members if (id(m) in leaders) == is_whole]
            if not part:
                continue
            means, stds = zip(*(each.summary(scalar) for each in part), strict=True)
            traces.append(
                {
                    "name": _text(name),
                    "x": [
                        m.fields[path] if is_numeric else _text(shown(m.fields[path])) for m in part
                    ],
                    "y": means,
                    "text": [_text(tables.label(each.fields, paths)) for each in part],
                    "hovertemplate": "%{text}<br>%{y:.5g}<extra></extra>",
                    "error_y": {"array": stds, "visible": any(stds), "thickness": 1},
                    "mode": "lines+markers" if is_joined and is_numeric and is_whole else "markers",
                    "marker": {"size": 8, "symbol": "circle" if is_whole else "circle-open"},
                    "line": {"color": COLOURS[index], "width": 1.6},
                    "legendgroup": str(index),
                    "showlegend": bool(name) and (is_whole or len(part) == len(members)),
                }
            )
    return Chart(f"{scalar} against {path}", _figure(traces, axis))


def _curves(trial: Trial) -> dict[str, dict[str, dict[int, float]]]:
    """Returns values by scalar, by what distinguishes its curves, and by step."""
    found: dict[str, dict[str, dict[int, float]]] = collections.defaultdict(dict)
    for row in metrics.read(trial.folder):
        source = json.dumps({"evaluator": row["collection"], **(row.get("settings") or {})})
        for name, value in row.items():
            if is_number(value) and name not in _NOT_CURVES and not name.endswith("_spread"):
                found[name].setdefault(source, {})[row["step"]] = value
    return {
        name: dict(zip(_distinctions(list(curves)), curves.values(), strict=True))
        for name, curves in found.items()
    }


def _distinctions(sources: list[str]) -> list[str]:
    settings = [flattened(json.loads(source)) for source in sources]
    paths = [p for p in all_keys(settings) if len({shown(s.get(p)) for s in settings}) > 1]
    return [tables.label(each, paths) for each in settings]


def _thinned(values: list[tuple[int, float]], most: int) -> list[tuple[int, float]]:
    """Keeps both ends, and the lowest and highest of each stretch, so that spikes still show."""
    if len(values) <= most:
        return values
    size = math.ceil(2 * len(values) / most)
    stretches = (values[start : start + size] for start in range(0, len(values), size))
    kept = {pick(part, key=lambda pair: pair[1]) for part in stretches for pick in (min, max)}
    return sorted(kept | {values[0], values[-1]})


def _figure(traces: list[Json], x_axis: Json) -> Json:
    values = [value for trace in traces for value in trace["y"]]
    y_axis = {"type": "log" if _is_wide(values, 5) else "linear"}
    return {"data": traces, "xaxis": x_axis, "yaxis": y_axis}


def _is_wide(values: Sequence[float], ratio: float) -> bool:
    return min(values) > 0 and max(values) >= ratio * min(values)


def _text(text: str) -> str:
    """Plotly reads tags, links among them, in every label."""
    return html.escape(text, quote=False)

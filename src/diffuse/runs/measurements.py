"""A scalar with how it was measured, which decides what it may be compared or averaged with."""

import contextlib
import json
from collections.abc import Iterable
from typing import NamedTuple

from etils import epath

from diffuse.errors import UserError
from diffuse.runs import metrics, record
from diffuse.runs.values import experiment_fields, flattened, is_number
from diffuse.utils.trees import Json

COUNTS = (
    *("k", "real_count", "fake_count", "real_rows", "fake_rows"),
    *("real_pairs", "fake_pairs", "real_captions_cut", "fake_captions_cut"),
)
# These say what was measured, and may differ within a ranking. Any other setting is the yardstick.
_OF_THE_SUBJECT = (
    *("sampler", "ema", "guide", "guide_step", "guide_scale", "from_run", "trained_on", "seed"),
    "metrics",
)
# These may change under one path: the real images, the features' weights, the evaluator's code.
_FILES_OF_THE_YARDSTICK = ("real", "features", "code")
# The config's fields that give a loss its units.
_OF_ANY_LOSS = ("model.process.path", "model.process.parameterization", "model.codec")
_OF_THE_TRAINING_LOSS = ("model.objective",)


class Measurement(NamedTuple):
    """`value` is None where it was not finite."""

    value: float | None
    step: int
    settings: Json

    @property
    def yardstick(self) -> str:
        """Equal for values that may be ranked against each other, at one step."""
        kept = {p: v for p, v in self.settings.items() if p.split(".")[0] not in _OF_THE_SUBJECT}
        return json.dumps(kept, sort_keys=True)

    @property
    def procedure(self) -> str:
        """Equal for values that may be averaged, at one step."""
        return json.dumps(self.settings | {"metrics": None}, sort_keys=True)

    @property
    def sample_count(self) -> float:
        return self.settings.get("fake_count") or self.settings.get("num_samples") or 0


def is_floor(name: str) -> bool:
    """Whether a scalar is what real images score, which says nothing about the model."""
    return name.endswith("_real")


def newest(run: epath.Path, rows: Iterable[metrics.Row]) -> dict[str, list[Measurement]]:
    """Returns each scalar's values at its newest step. Of the same name, the trainer's wins."""
    found: dict[str, list[metrics.Row]] = {}
    for row in sorted(rows, key=_precedence):
        for name in (name for name, value in row.items() if value is None or is_number(value)):
            is_rival = name in found and _precedence(found[name][0]) == _precedence(row)
            found[name] = [*found[name], row] if is_rival else [row]
    config, data = {}, None
    with contextlib.suppress(UserError):  # The report says what is damaged.
        config = experiment_fields(record.read_config(run) or {})
        data = (record.read(run) or {}).get("data", {}).get("fingerprint")
    return {
        name: [Measurement(r[name], r["step"], _settings(name, r, config, data)) for r in rivals]
        for name, rivals in found.items()
    }


def _settings(name: str, row: metrics.Row, config: Json, data: str | None) -> Json:
    is_training = row["collection"] == metrics.TRAIN
    settings = flattened(row.get("settings") or {}) | {k: row[k] for k in COUNTS if k in row}
    settings["data" if is_training else "trained_on"] = data
    content = row.get("fingerprints") or {}
    settings |= {f"content.{part}": content.get(part) for part in _FILES_OF_THE_YARDSTICK}
    if "loss" in name:
        units = _OF_ANY_LOSS + (_OF_THE_TRAINING_LOSS if is_training else ())
        settings |= {p: v for p, v in config.items() if p == "model" or p.startswith(units)}
        settings.pop("model.objective.label_dropout", None)
    return {path: value for path, value in settings.items() if value is not None}


def _precedence(row: metrics.Row) -> tuple[bool, int]:
    return row["collection"] == metrics.TRAIN, row["step"]

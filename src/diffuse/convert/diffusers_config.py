"""Reads a diffusers config so that no key that diffusers would read is ignored."""

import json
import math
import pathlib
import re
from collections.abc import Callable, Collection
from typing import Any, Self

from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.trees import Json

# The readers know every argument that their classes have in this release.
_NEWEST_KNOWN = (0, 44)
# `EMAModel.save_pretrained` adds these to its network's config.
_EMA_KEYS = (
    "decay",
    "inv_gamma",
    "min_decay",
    "optimization_step",
    "power",
    "update_after_step",
    "use_ema_warmup",
)


class Config:
    """Each method takes a key out, or gives diffusers' default. `finish` judges what is left.

    Where the default is `None`, so may the value be.
    """

    def __init__(self, stored: Json, where: str) -> None:
        self.where, self.kind = where, stored.get("_class_name")
        self._version = str(stored.get("_diffusers_version"))
        unread = stored.get("_use_default_values") or ()
        # Keys with an underscore record where and by which release it was saved.
        self._left = {k: v for k, v in stored.items() if not k.startswith("_") and k not in unread}

    @classmethod
    def read(cls, path: pathlib.Path, where: str) -> Self:
        if not path.is_file():
            raise UserError(
                f"There is no {where}. Give the folder of a whole diffusers pipeline, as "
                "`pipeline.save_pretrained` writes it."
            )
        if not isinstance(stored := files.read_json(path), dict):
            raise UserError(f"{where} holds no JSON object. Download or save it again.")
        return cls(stored, where)

    def take(self, key: str, default: Any, fits: Callable[[Any], bool], supported: str) -> Any:
        value = self._left.pop(key, default)
        if not (value is default is None or fits(value)):
            raise self.refusal(key, value, supported)
        return value

    def has(self, key: str) -> bool:
        return key in self._left

    def choice(self, key: str, default: Any, *others: Any) -> Any:
        allowed = default, *others
        return self.take(key, default, lambda value: value in allowed, _either(allowed))

    def choices(self, key: str, default: list[str], allowed: Collection[str]) -> list[str]:
        def fits(values: Any) -> bool:
            return isinstance(values, list) and all(value in tuple(allowed) for value in values)

        return self.take(key, default, fits, f"a list of {_either(allowed)}")

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.choice(key, default, not default))

    def count(self, key: str, default: int | None, least: int = 1) -> Any:
        return self.take(key, default, lambda n: is_count(n, least), f"a whole number from {least}")

    def number(self, key: str, default: float, below: float = math.inf) -> float:
        supported = "a number from 0" + (f" to below {below:g}" if below < math.inf else "")
        return float(self.take(key, default, lambda x: is_number(x) and 0 <= x < below, supported))

    def positive(self, key: str, default: float, below: float = math.inf) -> float:
        if not (value := self.number(key, default, below)):
            raise self.refusal(key, value, "a number above 0")
        return value

    def counts(self, key: str, default: list[int]) -> list[int]:
        return self.take(key, default, are(is_count), "a list of whole numbers")

    def without_effect(self, *keys: str) -> None:
        """Takes keys that change no result in diffusers either."""
        for key in keys:
            self._left.pop(key, None)

    def finish(self) -> None:
        """diffusers ignores a key that its class lacks, but a later release's class may have it."""
        self.choice("quantization_config", None)
        self.without_effect(*_EMA_KEYS)
        release = tuple(int(part) for part in re.findall(r"\d+", self._version)[:2])
        if self._left and release > _NEWEST_KNOWN:
            raise UserError(
                f"{self.where} sets {', '.join(sorted(self._left))}, which diffuse does not know, "
                f"and diffusers {self._version} may read. If that changes nothing, remove it from "
                "a copy of the folder."
            )

    def parts_left(self) -> list[str]:
        """Of a pipeline's index: the components that have not been taken."""
        return [key for key, value in self._left.items() if isinstance(value, list) and any(value)]

    def refusal(self, key: str, value: Any, supported: str) -> UserError:
        shown = json.dumps(value)
        shown = shown if len(shown) <= 200 else shown[:200] + "…"
        return UserError(
            f"{self.where} sets {key} to {shown}, which is not supported. It must be {supported}."
        )


def is_count(value: Any, least: int = 1) -> bool:
    return type(value) is int and value >= least


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def are(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Returns the test for a list of such values that is not empty."""
    return lambda values: isinstance(values, list) and bool(values) and all(map(fits, values))


def _either(allowed: Collection[Any]) -> str:
    return " or ".join(map(json.dumps, allowed))

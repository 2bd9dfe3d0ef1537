"""Keeps each result as it comes, so that a benchmark of hours can be stopped and started again."""

import pathlib
from collections.abc import Callable
from typing import Any

from diffuse.utils import files


class Ledger:
    def __init__(self, path: pathlib.Path) -> None:
        self._path = files.absolute(path)
        self._kept = files.read_json(self._path) if self._path.exists() else {}

    def once(self, name: str, measure: Callable[..., Any], *arguments: object) -> Any:
        if name not in self._kept:
            self._kept[name] = measure(*arguments)
            files.write_json(self._path, self._kept)
            print(f"{self._path.parent.name}: {name}: {self._kept[name]}", flush=True)
        return self._kept[name]

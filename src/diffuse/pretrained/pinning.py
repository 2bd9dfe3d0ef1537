"""Identifies a frozen network by its hash, and one from the hub by its revision too."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from etils import epath

from diffuse.errors import UserError
from diffuse.pretrained import hub
from diffuse.utils.trees import Json

KEYS = ("sha256", "revision", "encoder_sha256", "encoder_revision", "config_sha256", "saved_step")
"""The keys that pinning may add to a stored record."""
_Part = TypeVar("_Part")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pinnable:
    """The description of a frozen network. Once pinned, it refuses to load any other.

    Attributes:
        sha256: Of the weights and the settings that change results, wherever and however they
            are saved.
        revision: The commit that is fetched, for a model on the hub.
    """

    ROLE: ClassVar[str]

    sha256: str = ""
    revision: str = ""

    def pinned(self, *, download: bool = True) -> Self:
        """Returns a copy that is known by its hash. It reads nothing if this one already is.

        Without `download`, a hub model that is not cached stays as it is.
        """
        with hub.allow_downloads(download):
            return self if self.sha256 else dataclasses.replace(self, **self._pin())
        return self

    def _pin(self) -> Json:
        """Returns the values of the pin's fields, for the files as they are now."""
        raise NotImplementedError

    def _check_hash(self, found: str, expected: str, source: str, advice: str = "") -> None:
        if expected and found != expected:
            raise UserError(
                f"{source} is not the {self.ROLE} that the model was made with: its hash is "
                f"{found[:12]}, not {expected[:12]}. Put the original back, or write its place in "
                f"the model's model.json. {advice}".strip()
            )

    def __getstate__(self) -> Json:
        # Data workers receive the description, not the loaded weights.
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def pinned(part: _Part, *, download: bool = True) -> _Part:
    """Takes any codec or teacher. One with no frozen network of ours stays as it is."""
    return part.pinned(download=download) if isinstance(part, Pinnable) else part


def digest(*values: object) -> str:
    """Hashes JSON values. Stored models rely on what each network passes never changing."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def digest_tensors(tensors: Mapping[str, np.ndarray]) -> str:
    """Hashes named tensors, whatever their dtype or their file's format."""
    total = hashlib.sha256()
    for name in sorted(tensors):
        total.update(f"{name}{tensors[name].shape}".encode())
        total.update(np.ascontiguousarray(tensors[name], "<f4").data)
    return total.hexdigest()


def digest_file(path: epath.Path) -> str:
    stream: Any
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()

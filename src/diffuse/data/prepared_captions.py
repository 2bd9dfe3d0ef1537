"""The captions of prepared data, which lie beside the shards and can be added to them later."""

import dataclasses
from typing import Any

from etils import epath

from diffuse.data import caption_store
from diffuse.data.dataset import Captions
from diffuse.errors import UserError
from diffuse.utils import files

FILE = "captions.jsonl"


def write(captions: Captions, folder: epath.Path) -> dict[str, str]:
    """Returns the manifest's entry."""
    with files.replacing(folder / FILE) as partial:
        with partial.open("wb") as file:
            caption_store.write(caption_store.each(captions), file)  # type: ignore[arg-type]
        files.flush(partial)
    sha256 = caption_store.load(folder / FILE).fingerprint
    return {"sha256": sha256, "fingerprint": captions.fingerprint}


def read(folder: epath.Path, entry: dict[str, Any]) -> Captions:
    found = caption_store.load(folder / FILE) if (folder / FILE).exists() else None
    if found is None or found.fingerprint != entry["sha256"]:
        raise UserError(
            f"{folder / FILE} is missing, or has changed since it was prepared. Copy it again, or "
            "run the same `diffuse prepare` again, which keeps the shards."
        )
    return dataclasses.replace(found, fingerprint=entry["fingerprint"])


def check_are_same(captions: Captions | None, folder: epath.Path, manifest: dict[str, Any]) -> None:
    """Refuses to replace other captions, which a run may have been trained on."""
    stored = manifest.get("captions")
    is_other = captions and stored and stored.get("fingerprint") != captions.fingerprint
    if is_other and (folder / FILE).exists():
        raise UserError(
            f"{folder} holds these images with other captions. To replace only the captions, "
            f"delete {folder / FILE} and run this again. Or choose another folder."
        )

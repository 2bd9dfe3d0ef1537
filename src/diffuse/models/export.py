"""Writes a model as a folder that can be shared: weights, description and model card."""

import dataclasses
from collections.abc import Callable
from typing import Any

from etils import epath

from diffuse import files
from diffuse.models import backbones, cards, folders, loading, rae, slots, weights
from diffuse.models.description import BUNDLED_CODEC, FILENAME, read_record
from diffuse.models.model import Model

_OTHER_TASKS: dict[str, tuple[Callable[..., Any], Callable[..., str]]] = {
    rae.TASK: (rae.read_weights, cards.for_decoder),
    backbones.TASK: (backbones.read_weights, cards.for_backbone),
    slots.TASK: (weights.read, cards.for_slots),
}


def export(
    source: epath.PathLike,
    out: epath.PathLike,
    *,
    step: int | None = None,
    ema: str | None = None,
    allow_imports: bool = False,
) -> None:
    """Exports the network of any task. The arguments are those of `diffuse.load`."""
    folder = loading.locate(source)
    record = files.read_json(folder / FILENAME) if (folder / FILENAME).exists() else None
    task = str(record.get("task")) if isinstance(record, dict) else ""
    if task not in _OTHER_TASKS:
        write(loading.load(folder, step=step, ema=ema, allow_imports=allow_imports), out)
        return
    read_weights, card = _OTHER_TASKS[task]
    record, tree = read_record(folder, task), read_weights(folder, step, ema)
    with folders.filling(out) as partial:
        _store(partial, record, tree, card(record, tree, _name(out)))


def write(model: Model, out: epath.PathLike, *, imported: bool = False) -> None:
    """Fills a new folder. An autoencoder from a local folder is copied in, to travel with it."""
    description = model.description
    codec: Any = description.codec
    with folders.filling(out) as partial:
        if hasattr(codec, "copy_to") and files.absolute(codec.source).exists():
            (partial / BUNDLED_CODEC).mkdir()
            codec.copy_to(partial / BUNDLED_CODEC)
            bundled = dataclasses.replace(codec, source=f"./{BUNDLED_CODEC}")
            description = dataclasses.replace(description, codec=bundled)
        record = description.to_json()
        card = cards.for_generator(record, model.params, _name(out), imported=imported)
        _store(partial, record, model.params, card)


def _name(out: epath.PathLike) -> str:
    return files.absolute(out).name


def _store(folder: epath.Path, record: Any, tree: Any, card: str) -> None:
    weights.write_safetensors(folder / weights.FILENAME, tree)
    files.write_json(folder / FILENAME, record)
    files.write_text(folder / "README.md", card)

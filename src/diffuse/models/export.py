"""Writes a model as a folder that can be shared: weights, description and model card."""

import dataclasses
from typing import Any

from etils import epath

from diffuse import files
from diffuse.models import cards, folders, loading, rae, weights
from diffuse.models.description import BUNDLED_CODEC, FILENAME
from diffuse.models.model import Model


def export(
    source: epath.PathLike,
    out: epath.PathLike,
    *,
    step: int | None = None,
    ema: str | None = None,
    allow_imports: bool = False,
) -> None:
    """Exports a generative model or an RAE decoder. The arguments are those of `diffuse.load`."""
    folder = loading.locate(source)
    record = files.read_json(folder / FILENAME) if (folder / FILENAME).exists() else None
    if isinstance(record, dict) and record.get("task") == rae.TASK:
        tree = rae.read_weights(folder, step, ema)
        with folders.filling(out) as partial:
            _store(partial, record, tree, cards.for_decoder(record, tree["params"], _name(out)))
    else:
        model = loading.load(folder, step=step, ema=ema, allow_imports=allow_imports)
        write(model, out)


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

"""Writes a model as a folder that can be shared: weights, description and model card."""

from typing import Protocol, runtime_checkable

from etils import epath

from diffuse.conditions.text import BUNDLED_ENCODER, Text
from diffuse.models import cards, weights
from diffuse.models.description import FILENAME, read_record
from diffuse.models.locating import BUNDLED_CODEC
from diffuse.models.model import Model
from diffuse.runs import descriptions, modules
from diffuse.utils import files
from diffuse.utils.progress import say, warn
from diffuse.utils.trees import Json, Params


@runtime_checkable
class _Portable(Protocol):
    """A codec whose weights can travel with a model."""

    source: str

    def copy_to(self, folder: epath.Path) -> None: ...


def write(
    model: Model, out: epath.PathLike, code: modules.Sources, *, imported: bool = False
) -> None:
    """Fills a new folder. An autoencoder or a text encoder from a local folder is copied in."""
    codec, record = model.description.codec, model.description.to_json()
    with files.filling(out) as partial:
        if isinstance(codec, _Portable) and files.absolute(codec.source).exists():
            (partial / BUNDLED_CODEC).mkdir()
            codec.copy_to(partial / BUNDLED_CODEC)
            record["codec"]["source"] = f"./{BUNDLED_CODEC}"
        for index, condition in enumerate(model.description.conditions):
            if isinstance(condition, Text) and files.absolute(condition.encoder).exists():
                (partial / BUNDLED_ENCODER).mkdir()
                condition.opened().copy_to(partial / BUNDLED_ENCODER)
                record["conditions"][index]["encoder"] = f"./{BUNDLED_ENCODER}"
        card = cards.for_generator(record, model.params, imported=imported)
        store(partial, record, model.params, card.text(files.absolute(out).name), code)


def store(folder: epath.Path, record: Json, tree: Params, card: str, code: modules.Sources) -> None:
    weights.write_safetensors(folder / weights.FILENAME, tree)
    files.write_json(folder / FILENAME, record)
    files.write_text(folder / "README.md", card)
    modules.write(folder, code)
    if code:
        say(
            f"It carries a copy of your code, in {modules.FOLDER}/: {', '.join(sorted(code))}. "
            "Look through those files before you share it."
        )
    if any(name.startswith("__main__:") for name in modules.named_in(record)):
        warn(
            "The model uses classes from a notebook or a script, which cannot travel with "
            "it. To load it elsewhere, define them again first."
        )


def modules_of(folder: epath.Path, step: int | None) -> modules.Sources:
    """Returns the user's modules that a stored model needs: its own copies, if it has them."""
    names = modules.named_in(read_record(folder, step=step))
    return modules.needed(names, modules.read(descriptions.folder(folder, step)) or None)

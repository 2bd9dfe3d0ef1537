"""Finds a model's folder, here or on the Hugging Face hub."""

import os
import re

from etils import epath

from diffuse.conditions.text import BUNDLED_ENCODER
from diffuse.errors import UserError
from diffuse.models import weights
from diffuse.pretrained import hub
from diffuse.runs import modules
from diffuse.runs.descriptions import FILENAME
from diffuse.utils import files

BUNDLED_CODEC = "codec"
"""The subfolder in which an export carries its autoencoder."""


def locate(source: epath.PathLike, revision: str | None = None) -> epath.Path:
    """Returns the folder of a model, after downloading it if it is a Hugging Face repository."""
    folder, name = files.absolute(source), os.fspath(source)
    if folder.exists():
        return folder
    # `runs/typo` looks like a repository too, but is far more likely a mistake.
    is_repository = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not name.startswith("runs/")
    if not is_repository or folder.parent.exists():
        raise UserError(f"There is no model folder {source}. Check the path, or train it first.")
    wanted = [FILENAME, weights.FILENAME]
    folder = epath.Path(hub.locate(name, wanted, revision))
    text = (folder / FILENAME).read_text() if (folder / FILENAME).exists() else ""
    bundled = [part for part in (BUNDLED_CODEC, BUNDLED_ENCODER) if f'"./{part}"' in text]
    more = [f"{part}/*.{ending}" for part in bundled for ending in ("json", "safetensors")]
    if text and modules.named_in(files.read_json(folder / FILENAME)):
        more.append(f"{modules.FOLDER}/*")
    return epath.Path(hub.locate(name, wanted + more, folder.name)) if more else folder

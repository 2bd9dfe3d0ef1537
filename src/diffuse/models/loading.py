"""`diffuse.load`."""

import os
import re

import jax
from etils import epath
from flax import traverse_util

from diffuse import files, runtime
from diffuse.conditions.text import BUNDLED_ENCODER
from diffuse.errors import UserError
from diffuse.models import weights
from diffuse.models.description import BUNDLED_CODEC, FILENAME, Description
from diffuse.models.model import Model
from diffuse.runs import modules
from diffuse.trees import Params


def load(
    source: epath.PathLike,
    *,
    step: int | None = None,
    ema: str | float | None = None,
    allow_imports: bool = False,
) -> Model:
    """Opens a run folder, an exported or imported model, or a Hugging Face repository.

    Args:
        step: A run's checkpoint; by default the newest.
        ema: The name of a weight average, "none" for the weights as trained, or a relative
            length to rebuild from snapshots. By default, the run's first average.
        allow_imports: Lets `model.json` name classes from outside diffuse, and runs their code:
            the copy in the folder's `modules/`, or else what is installed.
    """
    folder = locate(source)
    description = Description.read(folder, step, allow_imports=allow_imports)
    runtime.configure()
    params = weights.read(folder, step, ema)
    check_weights(params, jax.eval_shape(description.init_params, jax.random.key(0)), folder)
    return Model(description, params)


def locate(source: epath.PathLike) -> epath.Path:
    """Returns the folder of a model, after downloading it if it is a Hugging Face repository."""
    folder, name = files.absolute(source), os.fspath(source)
    if folder.exists():
        return folder
    # `runs/typo` looks like a repository too, but is far more likely a mistake.
    is_repository = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not name.startswith("runs/")
    if not is_repository or folder.parent.exists():
        raise UserError(f"There is no model folder {source}. Check the path, or train it first.")
    from diffuse.pretrained import hub

    wanted = [FILENAME, weights.FILENAME]
    folder = epath.Path(hub.locate(name, wanted))
    text = (folder / FILENAME).read_text() if (folder / FILENAME).exists() else ""
    bundled = [part for part in (BUNDLED_CODEC, BUNDLED_ENCODER) if f'"./{part}"' in text]
    more = [f"{part}/*.{ending}" for part in bundled for ending in ("json", "safetensors")]
    if text and modules.named_in(files.read_json(folder / FILENAME)):
        more.append(f"{modules.FOLDER}/*")
    if more:
        folder = epath.Path(hub.locate(name, wanted + more))
    return folder


def check_weights(params: Params, expected: Params, folder: epath.Path) -> None:
    found, wanted = (
        {name: value.shape for name, value in traverse_util.flatten_dict(tree, sep=".").items()}
        for tree in (params, expected)
    )
    if differing := sorted(name for name in found | wanted if found.get(name) != wanted.get(name)):
        name = differing[0]
        raise UserError(
            f"The weights in {folder} do not fit its {FILENAME}: {name} has shape "
            f"{found.get(name)}, not {wanted.get(name)}. Restore the files that belong together."
        )

"""Finds a model's files, in a local folder or on the Hugging Face hub, and reads its tensors."""

import fnmatch
import pathlib
import re
from collections.abc import Sequence

import numpy as np
import safetensors.numpy

from diffuse.errors import UserError
from diffuse.progress import say

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SECONDS_TO_ANSWER = 10.0


def locate(name_or_folder: str, patterns: Sequence[str]) -> pathlib.Path:
    """Returns a local folder for a folder's path or for a hub name such as `owner/model`.

    A cached copy with a file for every pattern is used without touching the network.

    Args:
        name_or_folder: A folder that exists wins over a hub name with the same spelling.
        patterns: Shell patterns for the files to download.
    """
    folder = pathlib.Path(name_or_folder).expanduser()
    if folder.is_dir():
        return folder.absolute()
    if folder.exists():
        raise UserError(f"{name_or_folder} is a file. Give the folder that holds the model.")
    if not _HUB_NAME.fullmatch(name_or_folder):
        raise UserError(
            f"There is no folder {name_or_folder}. Give a model's folder, "
            "or its Hugging Face name in the form owner/model."
        )
    return _cached(name_or_folder, patterns) or _download(name_or_folder, patterns)


def read_tensors(folder: pathlib.Path) -> dict[str, np.ndarray]:
    """Returns the tensors of all the folder's `.safetensors` files, as float32."""
    tensors: dict[str, np.ndarray] = {}
    for path in sorted(folder.glob("*.safetensors")):
        try:
            tensors |= safetensors.numpy.load_file(path)
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Download it again.") from error
    if not tensors:
        raise UserError(f"{folder} has no .safetensors file. Copy model.safetensors into it.")
    return {name: tensor.astype(np.float32, copy=False) for name, tensor in tensors.items()}


def _cached(name: str, patterns: Sequence[str]) -> pathlib.Path | None:
    import huggingface_hub

    try:
        snapshot = huggingface_hub.snapshot_download(
            name, allow_patterns=list(patterns), local_files_only=True
        )
    except (OSError, ValueError):
        return None
    folder = pathlib.Path(snapshot)
    # An interrupted download leaves a snapshot with only its small files.
    present = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    return folder if all(fnmatch.filter(present, pattern) for pattern in patterns) else None


def _download(name: str, patterns: Sequence[str]) -> pathlib.Path:
    import huggingface_hub

    try:
        # One request with a deadline: the download itself retries for minutes.
        huggingface_hub.model_info(name, timeout=_SECONDS_TO_ANSWER)
        say(f"Downloading {name} from Hugging Face.")
        return pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    # The hub's releases use different HTTP libraries, whose errors share no base class.
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else type(error).__name__
        raise UserError(
            f"{name} is not a folder, is not cached, and could not be downloaded from Hugging Face "
            f"({cause}). Check the name. Without a network, run `hf download {name} "
            "--local-dir DIR` elsewhere, copy that folder here, and give its path in place of "
            "the name."
        ) from error

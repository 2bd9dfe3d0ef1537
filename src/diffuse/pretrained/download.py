"""Downloads one file into the cache, where it appears only once its hash is right."""

import hashlib
import http.client
import urllib.request

from etils import epath

from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import Progress, say

_SECONDS_TO_ANSWER = 20.0
_CHUNK = 2**20


def sha256(path: epath.Path) -> str:
    total = hashlib.sha256()
    with path.open("rb") as stream:
        while chunk := stream.read(_CHUNK):
            total.update(chunk)
    return total.hexdigest()


def fetch(url: str, expected_sha256: str, *, otherwise: str) -> epath.Path:
    """Returns the cached copy of `url`. `otherwise` tells the user what to do if this fails."""
    path = files.cache_dir("weights") / url.rpartition("/")[2]
    if path.exists() and sha256(path) == expected_sha256:
        return path
    say(f"Downloading {url}")
    with files.replacing(path) as partial:
        try:
            _copy(url, partial)
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"Could not download {url} ({error}). {otherwise}") from error
        if sha256(partial) != expected_sha256:
            raise UserError(
                f"The download of {url} has the wrong SHA-256 and was discarded. {otherwise}"
            )
    return path


def _copy(url: str, path: epath.Path) -> None:
    with urllib.request.urlopen(url, timeout=_SECONDS_TO_ANSWER) as response:
        total = int(response.headers.get("Content-Length") or 0) // _CHUNK
        with path.open("wb") as out, Progress("Downloading", total, unit="MiB") as progress:
            while chunk := response.read(_CHUNK):
                out.write(chunk)
                progress.update(out.tell() // _CHUNK)

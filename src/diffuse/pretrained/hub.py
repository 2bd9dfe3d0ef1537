"""Finds a model's files: in a local folder, on the Hugging Face hub, or at an address.

A `source` is a folder, or a name such as `owner/model`. A folder that exists wins over a name with
the same spelling. A `revision` is a commit on the hub. Without one it is the commit that is cached,
or else the newest. What the cache holds is used with no request.
"""

import contextlib
import contextvars
import fnmatch
import pathlib
import re
import sys
from collections.abc import Iterator, Sequence

from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import say

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SECONDS_TO_ANSWER = 10.0
_MAY_DOWNLOAD = contextvars.ContextVar("may_download", default=True)


class _NotCachedError(Exception):
    pass


def locate(source: str, patterns: Sequence[str], revision: str | None = None) -> pathlib.Path:
    """Returns a local folder that holds the model's files that match these shell patterns."""
    return (
        _local(source)
        or _cached(source, patterns, revision)
        or _download(source, patterns, revision)
    )


def find(source: str, names: Sequence[str], revision: str | None = None) -> str | None:
    """Returns the first of these files that the model has, whether or not it is cached."""
    if folder := _local(source):
        return next((name for name in names if (folder / name).is_file()), None)
    listed = _listed(source, revision)
    known = listed or [name for name in names if _cached(source, [name], revision)]
    # Only the list of one commit shows that a file does not exist.
    if set(names).isdisjoint(known) and not (listed and revision):
        _download(source, ["*config.json"], revision)
        known = _listed(source, revision)
    return next((name for name in names if name in known), None)


def revision_of(source: str, folder: pathlib.Path) -> str:
    """Returns the commit of the folder that `locate` gave, or nothing for a local model."""
    return "" if _local(source) else folder.name


@contextlib.contextmanager
def allow_downloads(allowed: bool) -> Iterator[None]:
    """If not allowed, leaves the block with no error at the point where it would reach the hub."""
    if allowed:
        yield
        return
    before = _MAY_DOWNLOAD.set(False)
    try:
        with contextlib.suppress(_NotCachedError):
            yield
    finally:
        _MAY_DOWNLOAD.reset(before)


def fetch(url: str, sha256: str, *, otherwise: str) -> str:
    """Returns the path of a cached copy of `url`. `otherwise` says what to do if this fails."""
    import pooch

    downloader = pooch.HTTPDownloader(sys.stderr.isatty(), timeout=2 * _SECONDS_TO_ANSWER)
    folder, name = files.cache_dir("weights"), url.rpartition("/")[2]
    try:
        return pooch.retrieve(url, sha256, name, folder, downloader=downloader)
    except OSError as error:
        raise UserError(f"Could not download {url} ({error}). {otherwise}") from error
    except ValueError as error:
        raise UserError(
            f"The download of {url} has the wrong SHA-256 and was discarded. {otherwise}"
        ) from error


def _local(source: str) -> pathlib.Path | None:
    folder = pathlib.Path(source).expanduser()
    if folder.is_dir():
        return folder.absolute()
    if folder.exists():
        raise UserError(f"{source} is a file. Give the folder that holds the model.")
    if not _HUB_NAME.fullmatch(source):
        raise UserError(
            f"There is no folder {source}. Give a model's folder, "
            "or its Hugging Face name in the form owner/model."
        )
    return None


def _listed(name: str, revision: str | None) -> list[str]:
    """The repository's files. A cache that was filled file by file has no such list."""
    import huggingface_hub
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        tree = huggingface_hub.get_cached_repo_tree(name, revision=revision or None)
    except (CachedRepoTreeNotFoundError, ValueError):
        return []
    return [file.path for file in tree]


def _cached(name: str, patterns: Sequence[str], revision: str | None) -> pathlib.Path | None:
    import huggingface_hub

    try:
        # It fails if a file that the cached list names, and that a pattern matches, is missing.
        snapshot = huggingface_hub.snapshot_download(
            name, revision=revision or None, allow_patterns=list(patterns), local_files_only=True
        )
    except (OSError, ValueError):
        return None
    folder = pathlib.Path(snapshot)
    if revision and _listed(name, revision):
        return folder
    # A file that is not here may be in a newer commit.
    present = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    return folder if all(fnmatch.filter(present, pattern) for pattern in patterns) else None


def _download(name: str, patterns: Sequence[str], revision: str | None) -> pathlib.Path:
    import huggingface_hub

    if not _MAY_DOWNLOAD.get():
        raise _NotCachedError
    try:
        # One request with a deadline: the download itself retries for minutes.
        huggingface_hub.model_info(name, revision=revision or None, timeout=_SECONDS_TO_ANSWER)
        say(f"Downloading {name} from Hugging Face.")
        snapshot = huggingface_hub.snapshot_download(
            name, revision=revision or None, allow_patterns=list(patterns)
        )
    # The hub's releases use different HTTP libraries, whose errors share no base class.
    except Exception as error:
        raise UserError(_explained(error, name, revision)) from error
    return pathlib.Path(snapshot)


def _explained(error: Exception, name: str, revision: str | None) -> str:
    from huggingface_hub import errors

    # The client reports a refused file as one that is not cached.
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    status = getattr(response, "status_code", None)
    log_in = "run `hf auth login`, or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Ask for access at https://huggingface.co/{name}, and {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return (
            f"{name} no longer has the revision {revision}. Run `hf download {name}`, and delete "
            "any such `revision` from model.json. The weights are still checked by their hash."
        )
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return (
            f"{name} is not a folder, and Hugging Face shows no such model. Check the name. If the "
            f"model is private, {log_in}."
        )
    if status in (401, 403):
        return (
            f"Hugging Face refused access to {name} (HTTP {status}). With a token that may read "
            f"it, {log_in}."
        )
    return (
        f"{name} is not a folder, is not wholly cached, and could not be downloaded from Hugging "
        f"Face ({f'HTTP {status}' if status else type(error).__name__}). Without a network, run "
        f"`hf download {name}{f' --revision {revision}' * bool(revision)} --local-dir DIR` "
        "elsewhere, copy that folder here, and give its path in place of the name."
    )

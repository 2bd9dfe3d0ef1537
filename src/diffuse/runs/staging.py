"""An object store cannot append. Files that grow are written here, and uploaded whole."""

import functools
import os
import tempfile
import threading

from etils import epath

from diffuse.utils import files

_UPLOADING = threading.Lock()
_uploaded: dict[str, tuple[int, int]] = {}


def folder(run: epath.Path) -> epath.Path:
    """Returns the local folder for a run's growing files: the run's own, if that is local."""
    return epath.Path(_temporary(run).name) if files.is_remote(run) else run


def upload(run: epath.Path) -> None:
    """Copies whatever has changed since the last call."""
    if not files.is_remote(run):
        return
    with _UPLOADING:
        for name in files.files_below(folder(run)):
            if name.rpartition("/")[2].startswith("."):
                continue
            path = folder(run) / name
            status = os.stat(path)
            if _uploaded.get(os.fspath(path)) != (stamp := (status.st_size, status.st_mtime_ns)):
                (run / name).write_bytes(path.read_bytes())
                _uploaded[os.fspath(path)] = stamp


@functools.cache
def _temporary(run: epath.Path) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="diffuse-")

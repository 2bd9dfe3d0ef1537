"""`failure.json`: why a run's last attempt failed."""

from etils import epath

from diffuse.utils import files

_FILENAME = "failure.json"
FORMAT_VERSION = 1


def write(run: epath.Path, message: str) -> None:
    files.write_json(run / _FILENAME, {"format_version": FORMAT_VERSION, "message": message})


def read(run: epath.Path) -> str | None:
    if not (run / _FILENAME).exists():
        return None
    record = files.read_json(run / _FILENAME)
    files.check_format_version(record, FORMAT_VERSION, run / _FILENAME)
    return record["message"]


def forget(run: epath.Path) -> None:
    (run / _FILENAME).unlink(missing_ok=True)

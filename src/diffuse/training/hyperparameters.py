"""A config as flat hyper-parameters, and their file for TensorBoard's HParams tab."""

from etils import epath

from diffuse.runs import staging
from diffuse.runs.values import experiment_fields, shown
from diffuse.training.events import EventWriter
from diffuse.utils import files
from diffuse.utils.trees import Json

_SUFFIX = ".hparams"


def of(config: Json) -> dict[str, bool | int | float | str]:
    return {
        path: value if isinstance(value, int | float) else shown(value)
        for path, value in experiment_fields(config).items()
    }


def write(run: epath.Path, config: Json) -> None:
    """TensorBoard joins them to the scalars in every folder below theirs, so they go at the top."""
    # Of several such files it would read the oldest.
    for name in files.names_in(run):
        if "tfevents" in name and name.endswith(_SUFFIX):
            (run / name).unlink(missing_ok=True)
    EventWriter(staging.folder(run), _SUFFIX).write_hparams(of(config), files.shortened(run))

"""A config as flat hyper-parameters, and their file for TensorBoard's HParams tab."""

import tensorflow as tf
from etils import epath
from tensorboard.plugins.hparams import api as hparams

from diffuse import files
from diffuse.runs import staging
from diffuse.runs.values import experiment_fields, shown
from diffuse.trees import Json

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
    writer = tf.summary.create_file_writer(str(staging.folder(run)), filename_suffix=_SUFFIX)
    with writer.as_default():
        hparams.hparams(of(config), trial_id=files.shortened(run))
    writer.close()

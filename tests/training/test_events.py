"""Our event files beside those that TensorFlow writes, as TensorFlow reads them."""

import io

import numpy as np
import PIL.Image
import pytest
from etils import epath

from diffuse.training.events import EventWriter


def logged(writer, folder):
    import tensorflow as tf

    random = np.random.default_rng(0)
    writer.write_scalars(3, {"loss": 0.25, "a/count": 7})
    writer.write_texts(4, {"config": "naïve\n`text`"})
    writer.write_histograms(5, {"weights": random.normal(size=(9, 9))}, {"weights": 4})
    writer.write_summaries(6, {"table": np.arange(6).reshape(2, 3)})
    writer.write_audios(7, {"tone": np.zeros((1, 8, 1), np.float32)}, sample_rate=8000)
    images = {
        "grey": random.integers(256, size=(2, 3, 5, 1), dtype=np.uint8),
        "colour": random.integers(256, size=(3, 5, 3)).astype(np.float32) / 255,
    }
    writer.write_images(8, images)
    writer.close()
    (path,) = folder.iterdir()
    # This reader verifies the checksums.
    for event in tf.compat.v1.train.summary_iterator(str(path)):
        for value in event.summary.value:
            plugin, array = value.metadata.plugin_data.plugin_name, tf.make_ndarray(value.tensor)
            if plugin == "images":
                pictures = [np.asarray(PIL.Image.open(io.BytesIO(png))) for png in array[2:]]
                array = np.concatenate([array[:2].astype(int), np.ravel(pictures)])
            yield (event.step, value.tag, plugin), array.ravel().tolist()


def test_every_kind_of_summary_reads_as_tensorflows_does(tmp_path):
    from clu import metric_writers

    ours, theirs = epath.Path(tmp_path / "ours"), tmp_path / "theirs"
    found = dict(logged(EventWriter(ours), ours))
    wanted = dict(logged(metric_writers.SummaryWriter(str(theirs)), theirs))
    assert list(found) == list(wanted) and len(found) == 8
    for key, values in wanted.items():
        assert found[key] == pytest.approx(values), key

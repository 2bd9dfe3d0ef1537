"""Writes TensorBoard's event files without TensorFlow, which takes seconds to load."""

import contextlib
import os
import socket
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from clu import metric_writers
from etils import epath
from flax import traverse_util
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.image import metadata as image_metadata
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from diffuse import pixels


class EventWriter(metric_writers.MetricWriter):
    """Appends to a new file in a local folder. It buffers nothing.

    TensorBoard's `EventFileWriter` writes in a thread, so a full disk would not stop training.
    """

    def __init__(self, folder: epath.Path, suffix: str = "") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self._path = folder / f"{name}{suffix}"
        self._append([Event(wall_time=time.time(), file_version="brain.Event:2")])

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        self._write(step, (scalar_pb(tag, value) for tag, value in scalars.items()))

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        self._write(step, (_image_pb(tag, np.asarray(value)) for tag, value in images.items()))

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        self._write(step, (text_pb(tag, text) for tag, text in texts.items()))

    def write_histograms(
        self, step: int, arrays: Mapping[str, Any], num_buckets: Mapping[str, int] | None = None
    ) -> None:
        buckets = num_buckets or {}
        self._write(step, (histogram_pb(tag, x, buckets.get(tag)) for tag, x in arrays.items()))

    def write_hparams(self, hparams: Mapping[str, Any], trial_id: str | None = None) -> None:
        flat = traverse_util.flatten_dict(dict(hparams), sep=".")
        plain = {k: v if isinstance(v, int | float) else str(v) for k, v in flat.items()}
        self._write(0, [hparams_pb(plain, trial_id)])

    def write_summaries(
        self, step: int, values: Mapping[str, Any], metadata: Mapping[str, Any] | None = None
    ) -> None:
        with self._through_tensorflow() as writer:
            writer.write_summaries(step, values, metadata)

    def write_audios(self, step: int, audios: Mapping[str, Any], *, sample_rate: int) -> None:
        with self._through_tensorflow() as writer:
            writer.write_audios(step, audios, sample_rate=sample_rate)

    def write_videos(self, step: int, videos: Mapping[str, Any]) -> None:
        with self._through_tensorflow() as writer:
            writer.write_videos(step, videos)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass

    @contextlib.contextmanager
    def _through_tensorflow(self) -> Iterator[metric_writers.MetricWriter]:
        """For the kinds that no shipped code logs. The events still go in this writer's file."""
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.closing(metric_writers.SummaryWriter(folder)) as writer:
                yield writer
            (written,) = epath.Path(folder).iterdir()
            with open(self._path, "ab") as file:
                file.write(written.read_bytes())

    def _write(self, step: int, summaries: Iterable[Summary]) -> None:
        self._append(Event(wall_time=time.time(), step=int(step), summary=s) for s in summaries)

    def _append(self, events: Iterable[Event]) -> None:
        with open(self._path, "ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def as_bytes(images: np.ndarray) -> np.ndarray:
    """Takes uint8 images, or floats from 0 to 1 as Kauldron's summaries are."""
    return images if images.dtype == np.uint8 else pixels.to_bytes(2.0 * images - 1)


def _image_pb(tag: str, images: np.ndarray) -> Summary:
    """Takes HWC or NHWC."""
    images = as_bytes(images.reshape(-1, *images.shape[-3:]))
    parts = [b"%d" % images.shape[2], b"%d" % images.shape[1], *map(pixels.as_png, images)]
    about = image_metadata.create_summary_metadata(display_name=None, description=None)
    tensor = make_tensor_proto(np.array(parts, object))
    return Summary(value=[Summary.Value(tag=tag, metadata=about, tensor=tensor)])

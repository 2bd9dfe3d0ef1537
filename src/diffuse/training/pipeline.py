"""Feeds Kauldron from a data set. Each batch is a pure function of the seed and the step."""

import dataclasses
import functools
from typing import Any, Self

import jax
import numpy as np
from etils import enp
from kauldron import kd
from kauldron.data import iterators

from diffuse import data, files
from diffuse.data.codec_identity import check_codec
from diffuse.data.dataset import digest, evenly_spaced
from diffuse.data.segmenting import segments_as_it_reads
from diffuse.diffusion.codecs import Codec, Pixels
from diffuse.errors import UserError
from diffuse.models import blocks
from diffuse.models.autoencoders import open_codec
from diffuse.pretrained.dinov2 import PatchTokens
from diffuse.training.encoding import Encoding, ResizedPixels


@dataclasses.dataclass(frozen=True, kw_only=True, eq=True)
class Images(kd.data.Pipeline):
    """Batches of `label`, and `image` (uint8) or with a codec `latent`, and perhaps `features`.

    Attributes:
        source: A path, or the name of a data set.
        image_size: A side, or (height, width). `None` keeps the data's own.
        channels: By default the data's own.
        flip: Mirrors each example with probability one half.
        on_error: `stop` at an unreadable image, or `skip` it.
        hold_out: Keeps this many examples from training, for data with no `val` split. `None`
            uses that split if there is one, and else keeps a tenth, up to 1,000.
        limit: Trains on only this many examples, evenly spaced.
        masks: Adds `mask` to the batch: `auto`, `data`, `grid:N` or `felzenszwalb`.
        codec: An autoencoder's folder or hub name, or a codec object.
        features: A DINOv2, such as `dinov2-base`, whose tokens join the batch for REPA.
        cache: Encodes and segments the data once, into the cache folder, and not at every step.
        num_workers: Threads that read ahead.
    """

    source: str
    batch_size: int
    image_size: int | tuple[int, int] | None = None
    channels: int | None = None
    flip: bool = False
    on_error: str = "stop"
    hold_out: int | None = 0
    limit: int | None = None
    masks: str | None = None
    codec: Codec | str = "pixels"
    features: PatchTokens | str | None = None
    cache: bool = False
    num_workers: int | None = None
    # Kauldron copies a pipeline several times, and opening a large folder is slow.
    _opened: dict[Any, data.Dataset] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )
    _stand_ins: bool = dataclasses.field(default=False, repr=False)

    @functools.cached_property
    def dataset(self) -> data.Dataset:
        """The examples that are trained on."""
        rest = self._split()[0] if self._held_out_count else self._open("train")
        if self.limit is not None and self.limit < 1:
            raise UserError(f"train_ds.limit is {self.limit}. It must be at least 1, or None.")
        if self.limit is None or self.limit >= len(rest):
            return rest
        return rest.subset(evenly_spaced(self.limit, len(rest)))

    @property
    def held_out(self) -> data.Dataset:
        try:
            return self._split()[1] if self._held_out_count else self._open("val")
        except data.MissingSplitError as error:
            raise UserError(
                f"{self.source} has no validation split. Set train_ds.hold_out to the number of "
                "examples to keep from training."
            ) from error

    @property
    def info(self) -> data.DatasetInfo:
        return self.dataset.info

    @property
    def model_codec(self) -> Codec:
        """The codec, as an object."""
        return self.encoding.codec

    @functools.cached_property
    def encoding(self) -> Encoding:
        codec = open_codec(self.codec) if isinstance(self.codec, str) else self.codec
        teacher: Any = (
            PatchTokens(self.features) if isinstance(self.features, str) else self.features
        )
        if self._stand_ins:
            shape = self.info.image_shape
            codec = codec if codec == Pixels() else ResizedPixels(codec.latent_shape(shape), shape)
            teacher = teacher and ResizedPixels(teacher.shape, shape)
        return Encoding(codec, teacher, masks=self.masks is not None)

    @functools.cached_property
    def element_spec(self) -> dict[str, enp.ArraySpec]:
        rows = self.batch_size // jax.process_count()
        fields = self.encoding.fields(self.info.image_shape)
        return {k: enp.ArraySpec((rows, *shape), dtype) for k, (shape, dtype) in fields.items()}

    def check(self) -> None:
        """Refuses what would fail at the first batch, without encoding one."""
        devices = jax.device_count()
        if self.batch_size < 1 or self.batch_size % devices:
            raise UserError(
                f"The batch size is {self.batch_size}, and must be a positive multiple of the "
                f"number of devices, {devices}. Change aux.batch_size."
            )
        if not self._stand_ins:
            codec = self.model_codec
            check_codec(self.info, None if codec == Pixels() else blocks.describe(codec), codec)
        self.dataset.read([], fields=self.encoding.stored_fields(self.info), flipped=self.flip)

    def smoke_test(self) -> Self:
        """Returns a copy with a small batch, and no frozen network to download."""
        return dataclasses.replace(
            self, batch_size=2 * jax.device_count(), cache=False, _stand_ins=True
        )

    def __iter__(self) -> "Batches":
        return Batches(source=self)

    def starting_at(self, step: int) -> Any:
        """Returns this process's stored examples, from the batch of that update on."""
        dataset = self._cached() if self.cache else self.dataset
        return data.batches(
            dataset,
            batch_size=self.batch_size,
            seed=self.seed,
            start_step=step,
            flip=self.flip,
            fields=self.encoding.stored_fields(dataset.info),
            process_index=jax.process_index(),
            process_count=jax.process_count(),
            num_workers=self.num_workers,
        )

    def _open(self, split: str) -> data.Dataset:
        options: dict[str, Any] = {
            "image_size": self.image_size,
            "channels": self.channels,
            "split": split,
            "on_error": self.on_error,
            "masks": self.masks,
        }
        key = (self.source, *options.values())
        if key not in self._opened:
            self._opened[key] = data.open_dataset(self.source, **options)
        return self._opened[key]

    @functools.cached_property
    def _held_out_count(self) -> int:
        if self.hold_out is not None:
            return self.hold_out
        try:
            self._open("val")
        except data.MissingSplitError:
            return min(max(len(self._open("train")) // 10, 1), 1000)
        return 0

    def _split(self) -> tuple[data.Dataset, data.Dataset]:
        whole, count = self._open("train"), self._held_out_count
        if not 0 < count < len(whole):
            raise UserError(
                f"hold_out is {count}, and {self.source} has {len(whole)} examples. "
                "Hold out fewer than that."
            )
        # Evenly spaced, so that each class of sorted data gives its share, whatever the seed.
        kept_out = evenly_spaced(count, len(whole))
        return whole.subset(np.delete(np.arange(len(whole)), kept_out)), whole.subset(kept_out)

    def _cached(self) -> data.Dataset:
        codec, teacher = self.encoding.codec, self.encoding.teacher
        options: dict[str, Any] = {}
        if codec != Pixels() and not self.info.codec:
            options |= {"codec": codec, "codec_description": blocks.describe(codec)}
        if teacher and self.info.features != teacher.name:
            options |= {"features": teacher, "features_name": teacher.name}
        if not options and not segments_as_it_reads(self.dataset):
            return self.dataset
        probe = self.encoding.identity(self.info.image_shape)
        folder = files.cache_dir("prepared") / digest(self.info.fingerprint, self.flip, probe)
        return data.prepare(self.dataset, folder, flips=self.flip, **options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batches(iterators.Iterator):
    """Its only state is the step, so checkpoints hold nothing of it."""

    source: Images
    _position: dict[str, Any] = dataclasses.field(default_factory=lambda: {"step": 0})

    def seek(self, step: int) -> None:
        self.close()
        self._position["step"] = step

    def close(self) -> None:
        if (stream := self._position.pop("stream", None)) is not None:
            stream.close()

    def __next__(self) -> dict[str, Any]:
        position, source = self._position, self.source
        with jax.transfer_guard("allow"):
            if "stream" not in position:
                position["stream"] = source.starting_at(position["step"])
            batch = source.encoding.finish(next(position["stream"]), source.seed, position["step"])
        position["step"] += 1
        return batch

    def __kd_ocp_handlers__(self) -> Any:
        raise UserError("This data needs diffuse's checkpointer. Use training.Checkpointer.")

    __kd_ocp_save_args__ = __kd_ocp_restore_args__ = __kd_ocp_handlers__

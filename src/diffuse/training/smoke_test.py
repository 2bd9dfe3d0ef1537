"""`--is_test`: one small step, with stand-ins for all that the trainer would download."""

import dataclasses
import functools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import numpy as np

from diffuse import pixels
from diffuse.conditions import Condition, Text
from diffuse.conditions.protocol import Survey
from diffuse.data import DatasetInfo
from diffuse.diffusion.codecs import Fitted, Shape, is_latent
from diffuse.tasks import PictureLosses
from diffuse.training.encoding import Encoding
from diffuse.training.evaluators.base import Evaluator
from diffuse.training.pipeline import Images


def changes(trainer: Any, workdir: str) -> dict[str, Any]:
    """Returns the fields of the trainer to replace."""
    data, evaluators = trainer.train_ds, trainer.evals.items()
    return {
        "workdir": workdir,
        "model": _without_dinov2(trainer.model),
        "stop_after_steps": 1,
        "train_ds": _as(_offline(type(data)), data, batch_size=2 * jax.device_count(), cache=False),
        "microbatches": min(trainer.microbatches, 2),
        "evals": {
            k: _small(e, data.info) if isinstance(e, Evaluator) else e for k, e in evaluators
        },
    }


def _without_dinov2(task: Any) -> Any:
    if not isinstance(losses := getattr(task, "losses", None), PictureLosses):
        return task
    return task.clone(losses=dataclasses.replace(losses, perceptual=0.0))


def _small(evaluator: Evaluator, data: DatasetInfo) -> Evaluator:
    own = {field.name: getattr(evaluator, field.name) for field in dataclasses.fields(evaluator)}
    # Memorisation would search all of a large data set, and latents alone cannot be compared.
    needs_others = "metrics" not in own or "image" not in data.fields
    small = {
        **dict.fromkeys(("num_samples", "num_train", "num_test", "num_real"), 8),
        **dict.fromkeys(("ema", "guide", "siglip")),
        "num_examples": 2,
        "batch_size": 2 * jax.local_device_count(),
        "most_steps": 4,
        "features": "pixels",
        "metrics": tuple(m for m in own.get("metrics") or () if m not in ("sfid", "is")) or None,
        "real": f"synthetic:{'x'.join(map(str, data.image_shape))}:0" if needs_others else None,
        "held_out": False,
        "k": 3,
    }
    # A field of the user's own may mean anything.
    shipped = next(
        kind for kind in type(evaluator).__mro__ if kind.__module__.startswith("diffuse.")
    )
    names = small.keys() & {field.name for field in dataclasses.fields(shipped)}
    return evaluator.replace(**{name: small[name] for name in names})


def _as(kind: type, value: Any, **changed: object) -> Any:
    """Returns a dataclass as one of a subclass."""
    own = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    return kind(**own | changed)


class _Offline(Images):
    is_smoke_test = True

    @functools.cached_property
    def encoding(self) -> Encoding:
        real, shape = super().encoding, self.info.image_shape
        codec: Any = real.codec
        if is_latent(codec) and not isinstance(codec, Fitted):
            codec = _ResizedPixels(codec.latent_shape(shape), shape)
        teacher = real.teacher and _ResizedPixels(real.teacher.shape, shape)
        return _as(_Unchecked, real, codec=codec, teacher=teacher)

    @property
    def model_conditions(self) -> tuple[Condition, ...]:
        real = super().model_conditions
        return tuple(_as(_RandomText, c) if type(c) is Text else c.smoke_test() for c in real)


def _offline(kind: type) -> type:
    """A subclass of `Images` keeps its own fields and reading."""
    return kind if issubclass(kind, _Offline) else type(kind.__name__, (_Offline, kind), {})


class _Unchecked(Encoding):
    def check(self, data: DatasetInfo) -> None:
        """No stand-in made the stored latents."""


@dataclasses.dataclass(frozen=True)
class _ResizedPixels:
    """Stands in for an autoencoder or an encoder of the same shape."""

    shape: Shape
    image_shape: Shape
    name: str = "resized_pixels"

    def latent_shape(self, image_shape: Shape) -> Shape:
        return self.shape

    def __call__(self, images: jax.Array) -> jax.Array:
        return jax.image.resize(pixels.to_unit_range(images), (len(images), *self.shape), "nearest")

    def encode(self, images: jax.Array) -> tuple[jax.Array, None]:
        return self(images), None

    def normalise(self, latents: jax.Array) -> jax.Array:
        return latents

    def decode(self, x: jax.Array) -> jax.Array:
        return jax.image.resize(x, (len(x), *self.image_shape), "nearest")


class _RandomText(Text):
    def tokens(self, texts: Sequence[str], *, cache: bool = True) -> list[np.ndarray]:
        randoms = (np.random.default_rng(zlib.crc32(text.encode())) for text in texts)
        return [random.normal(size=(2, self.width)) for random in randoms]

    def check_length(self, texts: Iterable[str]) -> None:
        return None

    def pinned(self) -> Self:
        return self

    def review(self, data: Survey) -> None:
        return None

    def parse(self, name: str, values: np.ndarray) -> np.ndarray:
        return values

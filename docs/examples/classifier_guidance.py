"""Guidance by a classifier with weights of its own (arXiv 2105.05233).

    python docs/examples/classifier_guidance.py runs/dit grid.png

It trains a small classifier on noisy images, and steers the model's unconditional samples by it.
"""

import sys

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image

import diffuse
from diffuse import data, diffusion


class Classifier(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, t: jax.Array) -> jax.Array:
        t = jnp.broadcast_to(t, x.shape[:1])[:, None]
        h = nn.silu(nn.Dense(128)(x.reshape(len(x), -1)) + nn.Dense(128)(t))
        return nn.Dense(self.classes)(nn.silu(nn.Dense(128)(h)))


class ClassifierGuidance(flax.struct.PyTreeNode):
    """As a pytree, it takes other weights, another class or another scale with no compilation."""

    classifier: Classifier = flax.struct.field(pytree_node=False)
    variables: dict
    wanted: int
    scale: float = 3.0

    def __call__(
        self, denoise: diffusion.ConditionalDenoiser, process: diffusion.Process
    ) -> diffusion.ConditionalDenoiser:
        def log_probability(x: jax.Array, t: jax.Array) -> jax.Array:
            return nn.log_softmax(self.classifier.apply(self.variables, x, t))[:, self.wanted].sum()

        def guided(
            x: jax.Array, t: jax.Array, labels: dict, end: jax.Array | None = None
        ) -> diffusion.Prediction:
            # The score is −noise/σ, and gains the classifier's gradient.
            prediction, (alpha, sigma) = denoise(x, t, labels, end), process.path.scales(t)
            shift = (
                self.scale * sigma**2 / jnp.maximum(alpha, 0.1) * jax.grad(log_probability)(x, t)
            )
            return process.with_data(prediction, x, t, prediction.data + shift)

        return guided


def train_classifier(
    model: diffuse.Model, images: np.ndarray, labels: np.ndarray, steps: int = 2000
) -> ClassifierGuidance:
    classifier, optimizer = Classifier(int(labels.max()) + 1), optax.adam(1e-3)
    clean, classes, process = model.encode(images), jnp.asarray(labels), model.description.process

    def loss(variables: dict, key: jax.Array) -> jax.Array:
        row_key, time_key, noise_key = jax.random.split(key, 3)
        rows = jax.random.randint(row_key, (64,), 0, len(clean))
        t = diffusion.UniformTimes()(process, time_key, len(rows))
        x = process.corrupt(clean[rows], process.noise(noise_key, clean[rows].shape), t)
        logits = classifier.apply(variables, x, t)
        return optax.softmax_cross_entropy_with_integer_labels(logits, classes[rows]).mean()

    def update(state: tuple, key: jax.Array) -> tuple[tuple, None]:
        updates, moments = optimizer.update(jax.grad(loss)(state[0], key), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    first = classifier.init(jax.random.key(0), clean[:1], 0.0)
    keys = jax.random.split(jax.random.key(1), steps)
    (variables, _), _ = jax.lax.scan(update, (first, optimizer.init(first)), keys)
    return ClassifierGuidance(classifier, variables, wanted=0)


def without_classes(
    denoise: diffusion.ConditionalDenoiser, process: diffusion.Process, null: int
) -> diffusion.ConditionalDenoiser:
    """A plain function is a wrapper too. This one hides the class from the model."""
    return lambda x, t, labels, end=None: denoise(x, t, {"label": 0 * labels["label"] + null}, end)


def sample(model: diffuse.Model, guidance: ClassifierGuidance, num: int) -> np.ndarray:
    unconditional = jax.tree_util.Partial(without_classes, null=len(model.class_names))
    return model.sample(num, guidance=1, wrappers=[unconditional, guidance])


if __name__ == "__main__":
    model = diffuse.load(sys.argv[1])
    examples = data.open_dataset("fashion_mnist").read(range(10_000))
    guidance = train_classifier(model, examples["image"], examples["label"])
    columns = [np.vstack(sample(model, guidance.replace(wanted=n), 6)) for n in range(10)]
    Image.fromarray(np.hstack(columns)[..., 0]).save(sys.argv[2])

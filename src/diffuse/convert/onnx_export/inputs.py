"""The inputs of an exported sampler besides its noise, and how they become a network's labels."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from diffuse.conditions import ClassMap, KnownPixels, Text, Vector
from diffuse.conditions.images import ImageCondition
from diffuse.conditions.protocol import Condition
from diffuse.convert.onnx_export.rewrites import required
from diffuse.diffusion.network import CLASS
from diffuse.errors import UserError, first_line
from diffuse.models.description import Description
from diffuse.models.sample_request import SampleRequest, make_request

EXAMPLES = 2
TOKENIZER = "tokenizer.json"
_PROMPTS = "a photo", ""
_PADDING = 0


class Input(NamedTuple):
    """An input of the graph.

    Attributes:
        example: Valid values, for a batch of `EXAMPLES`.
        meaning: For the card.
        code: NumPy that makes a valid batch of `count`, for the card.
        allowed: All the values that it may hold, if they are few.
    """

    example: np.ndarray
    meaning: str
    code: str
    allowed: np.ndarray | None = None

    def checked(self, name: str, values: jax.Array) -> jax.Array:
        if self.allowed is None:
            return values
        is_allowed = (values[..., None] == self.allowed).any(axis=-1)
        return required(values, is_allowed, f"{name} must be {self.meaning}")


def example_request(model: Description) -> SampleRequest:
    """Returns the classes and the conditions on which an export is checked."""
    given = {name: _example(c, name) for c in model.conditions for name in c.inputs}
    return make_request(
        model, [0, len(model.class_names) - 1] if model.class_names else None, given
    )


def _example(condition: Condition, name: str) -> Any:
    random, shape = np.random.default_rng(0), (EXAMPLES, *condition.input_shape(name))
    if isinstance(condition, Text):
        return _PROMPTS
    if name == "prompt":
        raise UserError(
            f"The condition {condition.name!r} takes text, which ONNX cannot. Of texts, only "
            "conditions.Text is exported."
        )
    if isinstance(condition, ClassMap):
        return random.choice(condition.ids, shape).astype(np.int32)
    if isinstance(condition, KnownPixels) and name == "mask":
        return random.random(shape) < 0.5
    if isinstance(condition, ImageCondition | Vector) and condition.mean:
        return random.normal(condition.mean, condition.std, shape).astype(np.float32)
    if isinstance(condition, ImageCondition):
        return random.integers(0, 256, shape, np.uint8)
    return random.random(shape, np.float32)


def of(request: SampleRequest) -> dict[str, Input]:
    """Returns the inputs by their names in the graph."""
    model, found = request.model, {}
    if classes := len(model.class_names):
        has_null = model.network.null_class
        found[CLASS] = Input(
            np.asarray(request.classes, np.int32),
            f"a class from 0 to {classes - 1}" + f", or {classes} for none" * has_null,
            f"np.arange(count, dtype=np.int32) % {classes}",
            np.arange(classes + has_null),
        )
    for condition in model.conditions:
        for name, own in _names(condition).items():
            found[own] = _input(condition, name, request.inputs[name])
    return found


def _names(condition: Condition) -> dict[str, str]:
    """A condition goes by its own name, unless it has several inputs."""
    inputs = condition.inputs
    return {name: name if len(inputs) > 1 else condition.name for name in inputs}


def _input(condition: Condition, name: str, values: np.ndarray) -> Input:
    if isinstance(condition, Text):
        tokenizer = tokenizer_of(condition)
        ids = np.array([each.ids for each in tokenizer.encode_batch(list(values))], np.int32)
        meaning = f"a prompt's token ids, padded with {_PADDING}"
        return Input(ids, meaning, f"np.array([{ids[0].tolist()}] * count, np.int32)")
    values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
    shape = ", ".join(map(str, ("count", *values.shape[1:]))) + "," * (values.ndim == 1)

    def filled(value: object) -> str:
        return f"np.full(({shape}), {value}, np.{values.dtype.type.__name__})"

    if isinstance(condition, ClassMap):
        meaning = f"a class map of the values {', '.join(map(str, condition.ids))}"
        return Input(values, meaning, filled(condition.ids[0]), np.array(condition.ids))
    if values.dtype == bool:
        meaning = "true where to sample" if isinstance(condition, KnownPixels) else "booleans"
        return Input(values, meaning, filled(True))
    if values.dtype == np.uint8:
        return Input(values, "pixels from 0 to 255", filled(128))
    if not isinstance(condition, ImageCondition | Vector):
        return Input(values, "in the data's own units", filled(0))
    columns = ", ".join(condition.columns if isinstance(condition, Vector) else ())
    mean = json.dumps([float(f"{number:.7g}") for number in condition.mean])
    return Input(values, "in the data's own units" + f": {columns}" * bool(columns), filled(mean))


def tokenizer_of(text: Text) -> Any:
    """Returns the encoder's tokenizer, set to tidy, cut and pad a prompt as diffuse does."""
    import tokenizers
    from tokenizers import normalizers

    tokenizer = tokenizers.Tokenizer.from_str(text.opened().tokenizer_json())
    spaces = normalizers.Replace(tokenizers.Regex(r"\s+"), " ")
    steps = [normalizers.NFC(), spaces, normalizers.Strip(), tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    tokenizer.enable_truncation(text.max_tokens)
    tokenizer.enable_padding(length=text.max_tokens, pad_id=_PADDING)
    return tokenizer


def labels_of(model: Description, given: Mapping[str, Any]) -> dict[str, Any]:
    """Traces what `SampleRequest.labels_at` computes."""
    encoded = {}
    for condition in model.conditions:
        if isinstance(condition, Text):
            encoded[condition.name] = _encoded_text(condition, given[condition.name])
            continue
        with _tracing(condition, "encode"):
            encoded[condition.name] = jnp.float32(condition.encode(_own(condition, given)))
    return model.labels(given.get(CLASS, jnp.zeros(len(given["noise"]), np.int32)), encoded)


def imposed(model: Description, samples: Any, given: Mapping[str, Any]) -> Any:
    for condition in model.conditions:
        with _tracing(condition, "impose"):
            samples = condition.impose(samples, _own(condition, given))
    return samples


def _own(condition: Condition, given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: given[own] for name, own in _names(condition).items()}


def _encoded_text(text: Text, ids: jax.Array) -> jax.Array:
    """The end token alone is the empty prompt, which has no tokens."""
    present = ids != _PADDING
    present &= present.sum(axis=1, keepdims=True) > 1
    padded: Any = jnp.where(present, ids, -1)
    tokens = jnp.pad(text.opened().embed(padded), [(0, 0), (0, 0), (0, 1)], constant_values=1)
    return jnp.where(present[..., None], tokens, 0)


@contextlib.contextmanager
def _tracing(condition: Condition, method: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError, TypeError) as error:
        raise UserError(
            f"The condition {condition.name!r} cannot be traced for ONNX: its `{method}` needs "
            f"NumPy's arrays. Write it with operators, or with the functions of "
            f"`values.__array_namespace__()`. ({first_line(error)})"
        ) from None

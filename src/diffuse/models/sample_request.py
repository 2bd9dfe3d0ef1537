"""From what a user gives a model, to the labels of each example."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from diffuse.conditions import KnownPixels, Text, Vector
from diffuse.conditions.protocol import Arrays, Condition, Randoms
from diffuse.diffusion import network
from diffuse.diffusion.guidance import NEGATIVE
from diffuse.diffusion.inpainting import Inpainting
from diffuse.errors import UserError, suggest
from diffuse.kinds import Tokens
from diffuse.models.description import Description
from diffuse.models.validation import as_array, checked_masks, colours, warn_if_empty
from diffuse.utils.progress import say

GivenLabels = Sequence[int | str] | None
Inputs = npt.ArrayLike | Mapping[str, npt.ArrayLike] | None
"""One condition's value, or several along a first axis. A vector's numbers may come by name."""
_NEGATIVE_PROMPT = NEGATIVE + "prompt"
_FLAGS = ("mask", "prompt", "source", "vectors")
_Given = TypeVar("_Given")


@dataclasses.dataclass(frozen=True)
class _Prefix(Condition):
    """The tokens that samples begin with. The sampler is given them, and the network is not."""

    kind: Tokens
    length: int
    name, fields, inputs, dropout = "prefix", (), ("prompt",), 0.0

    @classmethod
    def of(cls, model: Description) -> Self | None:
        """A model of captions takes `prompt` as one of those."""
        has_captions = any("prompt" in condition.inputs for condition in model.conditions)
        takes_it = isinstance(kind := model.kind, Tokens) and not has_captions
        return cls(cast(Tokens, kind), model.shape[0]) if takes_it else None

    def from_data(self, batch: Arrays, randoms: Randoms) -> Arrays:
        return {}

    def input_shape(self, name: str) -> tuple[int, ...]:
        return ()

    def parse(self, name: str, values: np.ndarray) -> np.ndarray:
        self.encode({name: values})
        return values

    def encode(self, given: Arrays) -> np.ndarray:
        """Returns whole examples, with −1 wherever they are free."""
        rows = self.kind.encode_all(list(given["prompt"]), "The prompt")
        if (longest := max(map(len, rows))) > self.length:
            raise UserError(
                f"The prompt has {longest:,} tokens, and a sample has {self.length:,}. Shorten it."
            )
        return np.stack([np.pad(r, (0, self.length - len(r)), constant_values=-1) for r in rows])


@dataclasses.dataclass(frozen=True, eq=False)
class SampleRequest:
    """Checked classes and inputs. Each repeats in turn, for as many examples as there are."""

    model: Description
    classes: np.ndarray | jax.Array
    inputs: Arrays
    negatives: Arrays = dataclasses.field(default_factory=dict, kw_only=True)

    @property
    def count(self) -> int | None:
        """The length of the longest input."""
        return max(map(len, self.inputs.values()), default=None)

    @property
    def negative_conditions(self) -> list[str]:
        """Those that have a value for guidance to move away from."""
        return [c.name for c in self.model.conditions if self.negatives.keys() & set(c.inputs)]

    def classes_at(self, rows: np.ndarray) -> np.ndarray | jax.Array:
        return self.classes[rows % len(self.classes)]

    def inputs_at(self, rows: np.ndarray) -> Arrays:
        return {name: values[rows % len(values)] for name, values in self.inputs.items()}

    def labels_at(self, rows: np.ndarray) -> network.Labels:
        inputs = self.inputs_at(rows)
        encoded = {c.name: c.encode(inputs).astype(np.float32) for c in self.model.conditions}
        negatives = {name: values[rows % len(values)] for name, values in self.negatives.items()}
        for condition in self.model.conditions:
            if condition.name in self.negative_conditions:
                encoded[NEGATIVE + condition.name] = condition.encode(negatives)
        return self.model.labels(self.classes_at(rows), encoded)

    def known_at(self, rows: np.ndarray) -> Inpainting | None:
        """Returns the part of these samples that a prompt gives."""
        if "prompt" not in self.inputs or not (prefix := _Prefix.of(self.model)):
            return None
        tokens = prefix.encode(self.inputs_at(rows))
        return Inpainting(jnp.asarray(tokens, jnp.float32), jnp.asarray(tokens >= 0))

    def imposed(self, images: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Corrects finished samples by whatever their inputs fix exactly."""
        for condition in self.model.conditions:
            images = condition.impose(images, self.inputs_at(rows))
        return images


def make_request(
    model: Description,
    labels: GivenLabels | jax.Array,
    inputs: Mapping[str, Inputs],
    *,
    every_class: bool = True,
    cut_prompts: bool = True,
) -> SampleRequest:
    """Checks a request.

    Args:
        every_class: Whether no labels mean each class in turn. Beside other conditions, and
            without this, they mean the null class. Without it the examples are given, and so
            take no prefix.
        cut_prompts: Whether a prompt that is too long is cut, as captions are, or refused.
    """
    given = routed(model, inputs)
    for name, (taker, values) in given.items():
        if isinstance(taker, Text) and not cut_prompts:
            taker.check_length(_texts(name, values))
        if isinstance(taker, _Prefix) and not every_class:
            raise UserError(
                "A prompt begins a new sample, and these are given whole. Leave it out."
            )
    parsed = {name: _parsed(model, taker, name, values) for name, (taker, values) in given.items()}
    negatives = {"prompt": parsed.pop(_NEGATIVE_PROMPT)} if _NEGATIVE_PROMPT in parsed else {}
    return SampleRequest(model, _classes(model, labels, every_class), parsed, negatives=negatives)


def null_classes(request: SampleRequest) -> SampleRequest:
    """Returns the request with no label in place of its classes."""
    return dataclasses.replace(request, classes=_classes(request.model, None, every_class=False))


def _classes(
    model: Description, labels: GivenLabels | jax.Array, every_class: bool
) -> np.ndarray | jax.Array:
    if isinstance(labels, jax.core.Tracer):
        return labels.reshape(-1)
    if labels is None and model.class_names and (model.conditions or not every_class):
        if not model.network.null_class:
            raise UserError("This model was trained with a label on every image. Give labels.")
        return np.array([len(model.class_names)], np.int32)
    return label_numbers(labels, model.class_names)


def routed(
    model: Description, inputs: Mapping[str, _Given | None], *, partial: bool = False
) -> dict[str, tuple[Condition, _Given]]:
    """Pairs each input with the condition that takes it, and refuses a surplus one.

    Without `partial`, it refuses a missing one too.
    """
    given = {name: values for name, values in inputs.items() if values is not None}
    takers = {name: condition for condition in model.conditions for name in condition.inputs}
    if "source" in given and "source" not in takers and "mask" in takers and "mask" not in given:
        given["mask"] = given.pop("source")  # A class map is the source of its picture.
    if "prompt" in takers and _NEGATIVE_PROMPT in given:
        takers[_NEGATIVE_PROMPT] = takers["prompt"]
    if "prompt" in given and (prefix := _Prefix.of(model)):
        takers["prompt"] = prefix
    for name in given.keys() - takers.keys():
        raise UserError(f"This model has no use for `{name}`. It takes {what_it_takes(model)}.")
    for name in () if partial else takers.keys() - given.keys():
        raise UserError(f"This model needs `{name}`. It takes {what_it_takes(model)}.")
    return {name: (takers[name], values) for name, values in given.items()}


def check_keywords(model: Description, given: Iterable[str], *takers: Callable[..., Any]) -> None:
    """Refuses a keyword that is no argument of these functions, nor any model's usual input."""
    known = {name for condition in model.conditions for name in condition.inputs}
    for taker in takers:
        parameters = inspect.signature(taker).parameters.values()
        known |= {each.name for each in parameters if each.kind != each.VAR_KEYWORD}
    for name in sorted(set(given) - known - {*_FLAGS, _NEGATIVE_PROMPT}):
        raise UserError(
            f"`{takers[0].__name__}` has no argument `{name}`, and this model has no use for "
            f"`{name}` as an input. {suggest(name, known)}"
        )


def flag_for(name: str) -> str:
    """Returns how a command is given this input."""
    return f"--{name}" if name in _FLAGS else f"--input {name}"


def what_it_takes(model: Description) -> str:
    parts = [
        f"`{name}` {_form(condition, name)} ({flag_for(name)})"
        for condition in model.conditions
        for name in condition.inputs
    ]
    if model.class_names:
        parts.append(f"`labels` from {len(model.class_names):,} classes (--labels)")
    if _Prefix.of(model):
        parts.append("`prompt` as a prefix (--prompt)")
    return " and ".join(parts) or "no condition"


def _form(condition: Condition, name: str) -> str:
    if isinstance(condition, Vector) and condition.columns:
        return f"of {','.join(condition.columns)}"
    if shape := condition.input_shape(name):
        return f"of shape {'×'.join(map(str, shape))}"
    return "as text" if name == "prompt" else "as a number"


def _texts(name: str, given: object) -> np.ndarray:
    texts = np.atleast_1d(np.array(given, object))
    if texts.ndim > 1 or not texts.size or not all(isinstance(text, str) for text in texts):
        raise UserError(f"`{name}` must be a text, or a list of one or more.")
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise UserError(f"`{name}` holds bytes that are not UTF-8. Give it in UTF-8.") from None
    return texts


def _in_models_order(vector: Vector, given: Any) -> Any:
    """Takes named numbers out of a mapping, a data frame or a structured array."""
    is_structured = isinstance(given, np.ndarray) and given.dtype.names
    names = list(given.dtype.names if is_structured else getattr(given, "keys", list)())
    if not names:
        return given
    if not vector.columns:
        say("note: This model does not record its vector's names, so only their order counts.")
    columns = [given[names[place]] for place in vector.places_in(names)]
    try:
        return np.stack(np.broadcast_arrays(*columns), axis=-1)
    except ValueError as error:
        raise UserError("The columns of `vectors` differ in length. Give all one.") from error


def _parsed(model: Description, taker: Condition, name: str, given: Any) -> np.ndarray:
    if name in ("prompt", _NEGATIVE_PROMPT):
        return taker.parse(name, _texts(name, given))
    shape = taker.input_shape(name)
    if isinstance(taker, KnownPixels) and name == "mask":
        warn_if_empty(given := checked_masks(given, shape))
    elif isinstance(taker, Vector):
        given = _in_models_order(taker, given)
    # A class map's classes are its palette's indices.
    read = np.asarray if name == "mask" else lambda picture: colours(picture, shape[-1])
    values = as_array(given, name, read)
    # One example needs no batch axis, and one channel needs no axis, but may have one.
    forms = [shape, shape[:-1] if shape[-1:] == (1,) else (*shape, 1)]
    if not (values.size and any(form in (values.shape, values.shape[1:]) for form in forms)):
        raise UserError(
            f"`{name}` has shape {values.shape}. This model takes {what_it_takes(model)}, with "
            "a first axis for several."
        )
    if values.dtype.kind not in "buif" or np.isinf(values).any():
        raise UserError(f"`{name}` must hold finite numbers. Remove any infinity or text.")
    if np.isnan(values).any() and not taker.takes_missing:
        raise UserError(f"`{name}` holds NaN, which this condition cannot take. Fill that in.")
    return taker.parse(name, values.reshape(-1, *shape))


def label_numbers(labels: GivenLabels | jax.Array, names: tuple[str, ...]) -> np.ndarray:
    """Returns the numbers to repeat in turn. `None` gives every class."""
    if labels is None:
        return np.arange(len(names) or 1, dtype=np.int32)
    if not names:
        raise UserError("This model was trained without classes, so leave out the labels.")
    given = np.atleast_1d(np.asarray(labels, object)).tolist()
    if not given:
        raise UserError("The list of labels is empty. Leave it out to get every class.")
    numbers = [_number(label, names) for label in given]
    # Among classes named by numbers, typed text could mean a name or a position.
    typed = [label for label in given if isinstance(label, str) and label.isdecimal()]
    places = [label for label in typed if label not in names]
    named = [label for label in typed if label in names and names.index(label) != int(label)]
    if places and named:
        raise UserError(
            f"{named[0]} is the name of a class, and {places[0]} can only be a position among "
            f"them. Give names alone. {suggest('', names)}"
        )
    return np.array(numbers, np.int32)


def _number(label: int | str, names: tuple[str, ...]) -> int:
    """Text is first taken as a name, since class folders are often called `2` or `10`."""
    if isinstance(label, str):
        if label in names:
            return names.index(label)
        folded = [name.casefold() for name in names]
        if folded.count(label.casefold()) == 1:
            return folded.index(label.casefold())
        if not label.removeprefix("-").isdecimal():
            raise UserError(f"This model has no class {label!r}. {suggest(label, names)}")
    if not 0 <= int(label) < len(names):
        raise UserError(f"This model's classes are numbered 0 to {len(names) - 1}, not {label}.")
    return int(label)

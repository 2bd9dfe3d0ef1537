"""Traces a model's sampler into `model.onnx`, checks that against the model, and adds a card."""

import dataclasses
import functools
import io
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
from etils import epath

from diffuse.conditions import Text
from diffuse.convert.onnx_export import inputs, lowering
from diffuse.convert.onnx_export.graph import BATCH
from diffuse.convert.onnx_export.inputs import EXAMPLES, Input
from diffuse.convert.onnx_export.rewrites import required
from diffuse.diffusion import sampling
from diffuse.diffusion.guidance import Clipping, NetworkDenoiser, Wrapper
from diffuse.diffusion.process import Process
from diffuse.diffusion.sampling import Sampler
from diffuse.errors import RunFailure, UserError, first_line
from diffuse.models import batch_runner, cards, inference
from diffuse.models.description import Description
from diffuse.models.model import Model
from diffuse.nn import cpu
from diffuse.nn.attention import in_forward_mode
from diffuse.utils import files
from diffuse.utils.progress import say
from diffuse.utils.trees import Params

FILENAME, OUTPUT = "model.onnx", "samples"
_SEED = 7
_TOLERANCE = 0.01
"""Of the RMS difference, where pixels span 2 and floats have a std of 1."""
_NOISE_FILE = "noise.npy"
_RANDOM_SEED = "np.array(random.integers(2**31), np.int32)"


def write(model: Model, out: epath.PathLike, sampler: Sampler, guide: Model | None = None) -> float:
    """Fills a new folder. Returns the largest difference from the model's own samples."""
    model, guide = _in_float32(model), guide and _in_float32(guide)
    described = model.description
    inference.check_sampler(described, sampler, guide.description if guide else None)
    request = inputs.example_request(described)
    given = {"noise": _noise(described), **inputs.of(request)}
    if sampling.adds_noise(sampler, described.process):
        meaning = "decides the noise that the solver adds: give each call another"
        given["seed"] = Input(np.array(_SEED, np.int32), meaning, _RANDOM_SEED)

    # Runtimes read only local files.
    is_remote = files.is_remote(files.absolute(out))
    with files.filling(out) as folder, tempfile.TemporaryDirectory() as scratch:
        local = epath.Path(scratch) if is_remote else folder
        say("Tracing the sampler.")
        _write_graph(model, sampler, guide, given, local / FILENAME)
        say(f"Checking {EXAMPLES} of its samples against the model's.")
        found = _run(local / FILENAME, given)
        with inference.in_float32(described):
            batches = model.batches(EXAMPLES, request, _SEED, sampler=sampler, guide=guide)
            expected = np.concatenate([model.finished(batch) for batch in batches])
        difference = _compare(described, found, expected)
        for name in files.names_in(local) if is_remote else ():
            (local / name).copy(folder / name)
        _write_companions(model, sampler, guide, given, folder, files.absolute(out).name)
    return difference


def _in_float32(model: Model) -> Model:
    with inference.in_float32(model.description) as exact:
        return Model(exact, model.params)


def _noise_at(model: Description, seed: Any, rows: Any) -> Callable[[Any], jax.Array]:
    of_one = functools.partial(model.process.noise, shape=model.shape)
    return functools.partial(batch_runner.per_row, of_one, seed, rows)


def _noise(model: Description) -> Input:
    example = np.asarray(_noise_at(model, _SEED, jnp.arange(EXAMPLES))(0))
    shape = ", ".join(map(str, ("count", *example.shape[1:])))
    if isinstance(model.process, Process):
        return Input(example, "unit Gaussian", f"random.standard_normal(({shape}), np.float32)")
    meaning = f"as its process samples it, which is how {_NOISE_FILE} was made"
    return Input(example, meaning, f'np.resize(np.load("{_NOISE_FILE}"), ({shape}))')


def _write_graph(
    model: Model,
    sampler: Sampler,
    guide: Model | None,
    given: Mapping[str, Input],
    path: epath.Path,
) -> None:
    """Traces a batch of one and maps it, so that no network needs to know of a free size."""
    described = model.description
    times = sampler.grid(described.process, sampler.steps)

    def whole(weights: Any, batch: dict[str, jax.Array]) -> jax.Array:
        batch = {name: given[name].checked(name, values) for name, values in batch.items()}
        seed = batch.pop("seed", None)

        def one(row: jax.Array, example: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
            own = {name: values[None] for name, values in example.items()}
            x = _sampled(described, sampler, times, weights, own, seed, row[None])
            samples, is_finite = _finished(described, x)
            return inputs.imposed(described, samples, own)[0].astype(np.float32), is_finite

        samples, is_finite = jax.vmap(one)(jax.lax.iota(np.int32, BATCH), batch)
        return required(samples, is_finite, "The samples hold NaN or infinity")

    def typed(example: np.ndarray) -> jax.ShapeDtypeStruct:
        shape = (BATCH, *example.shape[1:]) if example.ndim else ()
        return jax.ShapeDtypeStruct(shape, example.dtype)

    wrappers = inference.guidance_of(described, sampler, guide) + (Clipping(),) * sampler.clip
    types = {name: typed(each.example) for name, each in given.items()}
    try:
        with inference.in_float32(described), in_forward_mode(), cpu.plain_forms():
            lowering.write(whole, (model.params, wrappers), types, OUTPUT, path)
    except (jax.errors.JAXTypeError, NotImplementedError) as error:
        raise UserError(
            f"The model cannot be traced for ONNX. Its network, solver and codec must all work "
            f"under jax.vmap. ({first_line(error)})"
        ) from None


def _sampled(
    model: Description,
    sampler: Sampler,
    times: np.ndarray,
    weights: tuple[Params, Sequence[Wrapper]],
    given: Mapping[str, jax.Array],
    seed: jax.Array | None,
    rows: jax.Array,
) -> jax.Array:
    noise, solver = given["noise"], sampling.as_solver(sampler.solver)

    def step_noise(index: jax.Array) -> jax.Array:
        return jnp.zeros_like(noise) if seed is None else _noise_at(model, seed, rows)(index + 1)

    (params, wrappers), labels = weights, inputs.labels_of(model, given)
    denoise = NetworkDenoiser(model.bind(params), model.process, labels, wrappers)
    return sampling.sample(denoise, model.process, solver, times, noise, step_noise)


def _finished(model: Description, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Traces what `Model.to_images` computes. It also returns whether that is finite."""
    decoded = model.codec.decode(x)
    is_finite = jnp.isfinite(x).all() & jnp.isfinite(decoded).all()
    if not (scale := model.scale):
        return jnp.clip(127.5 * decoded + 128, 0, 255).astype(np.uint8), is_finite
    decoded = jnp.where(scale.is_constant, np.array(scale.mean, np.float32), decoded)
    return jnp.where(model.never_observed, np.nan, decoded), is_finite


def _run(path: epath.Path, given: Mapping[str, Input]) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # An error is raised too.
    try:
        session = onnxruntime.InferenceSession(os.fspath(path), options, ["CPUExecutionProvider"])
        return np.asarray(session.run(None, {name: x.example for name, x in given.items()})[0])
    except Exception as error:  # onnxruntime's have no base of their own.
        raise RunFailure(
            f"onnxruntime cannot run the traced sampler, so nothing was written: {error}"
        ) from None


def _compare(model: Description, found: np.ndarray, expected: np.ndarray) -> float:
    """Rounding may tip a sample's few pixels far, as a code book does, so the mean is judged."""
    difference = np.where(np.isnan(found) & np.isnan(expected), 0, found - expected)
    error = np.sqrt(np.mean((difference / (model.scale.std if model.scale else 127.5)) ** 2))
    if not error <= _TOLERANCE:
        raise RunFailure(
            f"The ONNX sampler differs from the model's by {error:.2g} of the data's scale, so "
            "nothing was written. Either the sampler amplifies rounding, which less guidance or "
            "more steps may cure, or an example depends on the others in its batch."
        )
    return float(np.abs(difference).max())


def _write_companions(
    model: Model,
    sampler: Sampler,
    guide: Model | None,
    given: Mapping[str, Input],
    folder: epath.Path,
    name: str,
) -> None:
    described = dataclasses.replace(model.description, sampler=sampler)
    for condition in described.conditions:
        if isinstance(condition, Text):
            files.write_text(folder / inputs.TOKENIZER, inputs.tokenizer_of(condition).to_str())
    if _NOISE_FILE in given["noise"].code:
        np.save(stored := io.BytesIO(), given["noise"].example)
        (folder / _NOISE_FILE).write_bytes(stored.getvalue())
    if described.class_names:
        files.write_json(folder / "classes.json", described.class_names)
    ports = [
        cards.OnnxInput(key, str(x.example.dtype), x.example.shape, x.meaning, x.code)
        for key, x in given.items()
    ]
    card = cards.for_onnx(described, model.params, ports, has_guide=guide is not None)
    files.write_text(folder / "README.md", card.text(name))

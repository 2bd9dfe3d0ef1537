"""Model cards: the README.md of an export, in the form that Hugging Face shows."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from diffuse.diffusion.sampling import SOLVERS
from diffuse.models.description import Description
from diffuse.runs import modules
from diffuse.utils import files
from diffuse.utils.trees import Json, Params

_CLASSES_SHOWN = 100
_IMAGE = {"type": "image"}
_CARD = """\
---
library_name: {library.name}
tags:
- {library.framework}
- {tag}
---

# {name}

{summary} {library.origin}

| | |
|---|---|
{table}

## Use

{library.place}

{use}

## Training data, licence and limits

Not recorded here. {advice}
"""
_SAMPLE = """\
```sh
diffuse sample MODEL {flag}--num=16 --out=samples.{ending}
```

```python
import diffuse

samples = diffuse.load("MODEL").sample(num=16, {argument}seed=0)  # {result}
```"""
_LATENTS = "It has no decoder. `diffuse sample MODEL --num=16 --out=samples.npy` writes latents."
_CONDITIONAL = """\
`diffuse sample MODEL --out=samples` says which of `--prompt`, `--source`, `--mask` and `--vectors`
it needs. In Python they are arguments of `diffuse.load("MODEL").sample`."""
_FORECAST = """\
`diffuse forecast MODEL DATA --out=forecast.nc` continues a recording on the model's grid. In Python
it is `diffuse.load("MODEL").forecast(history)`."""
_CUSTOM_CODE = """

This model runs code of its own, from `modules/`. Read that first, and then add `--allow_imports`,
or `allow_imports=True` in Python."""
_PIPELINE = """\
```python
from diffusers import DiffusionPipeline
pipe = DiffusionPipeline.from_pretrained("."{trust})
images = pipe({arguments}).images
```"""
_CUSTOM_PIPELINE = """

It needs only {needs}.
It runs `pipeline.py` and the code in `network/` and `scheduler/`, so read those first. The call
also takes `batch_size`, `generator`, `solver`, `num_inference_steps` and `guidance_scale`."""
_ONNX = """\
```python
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("model.onnx")
random, count = np.random.default_rng(), 4
inputs = {{
{inputs}
}}
(samples,) = session.run(None, inputs)
```

| name | type | shape | holds |
|---|---|---|---|
{table}"""
_ONNX_TEXT = """

The ids above are those of "a photo". With the `tokenizers` package, those of any prompt are
`tokenizers.Tokenizer.from_file("tokenizer.json").encode(prompt).ids`. It cuts a long one."""
_ADVICE = "Before you share this model, state its data, its licence and what it is fit for."
IMPORTED_ADVICE = "The weights come from another project's checkpoint, whose licence applies."


class _Library(NamedTuple):
    name: str
    framework: str
    origin: str
    place: str


_DIFFUSE = _Library(
    "diffuse",
    "jax",
    "It is stored for `diffuse`, a trainer for diffusion and flow models on JAX.",
    "`MODEL` is this folder, or the name of this repository.",
)
_DIFFUSERS = _Library(
    "diffusers",
    "pytorch",
    "It was exported from `diffuse`, a trainer for diffusion and flow models on JAX.",
    'Run this in this folder, or replace `"."` with its path or the name of this repository.',
)
_ONNXRUNTIME = _DIFFUSERS._replace(
    name="onnx",
    framework="onnx",
    place="`model.onnx` is the whole sampler. In this folder, with only onnxruntime and NumPy:",
)


class OnnxInput(NamedTuple):
    """`shape` is that of any batch, and `code` makes one of `count` examples."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    meaning: str
    code: str


class Card(NamedTuple):
    """What a model card says. `tag` is one of Hugging Face's, and `use` is Markdown."""

    tag: str
    summary: str
    facts: Mapping[str, str]
    use: str
    advice: str = _ADVICE
    library: _Library = _DIFFUSE

    def text(self, name: str) -> str:
        rows = (f"| {label} | {_as_text(value)} |" for label, value in self.facts.items())
        return _CARD.format(name=_as_text(name), table="\n".join(rows), **self._asdict())


def for_generator(record: Json, params: Params, *, imported: bool = False) -> Card:
    """Returns the card of the generative model whose `model.json` is `record`."""
    sampler, classes, conditions = record["sampler"], record["class_names"], record["conditions"]
    listed = ", ".join(map(str, classes[:_CLASSES_SHOWN]))
    listed += ", …" if len(classes) > _CLASSES_SHOWN else ""
    facts = {
        **common_facts(record, params),
        **_process_facts(record["process"]),
        "Codec": record["codec"].get("source", record["codec"]["type"]),
        "Sampler": f"{sampler['solver']['type']}, {sampler['steps']} steps, "
        f"guidance {sampler['guidance']['scale']}",
        "Classes": f"{len(classes)} ({listed})" if classes else "none",
    }
    opening = "A class-conditional" if classes else "An unconditional"
    if conditions:
        facts["Conditions"] = ", ".join(each["type"].replace("_", " ") for each in conditions)
        opening = "A conditional"
    for condition in conditions:
        if condition["type"] == "text":
            facts["Text encoder"] = condition["encoder"]
    summary = f"{opening} {'image generator' if _is_of_images(record) else 'generative model'}."
    use = _how_to_sample(record) + _CUSTOM_CODE * bool(modules.named_in(record))
    return Card("diffusion", summary, facts, use, IMPORTED_ADVICE if imported else _ADVICE)


def _process_facts(process: Json) -> dict[str, str]:
    """Only the Gaussian process is sure to have a path and a parameterization."""
    if process["type"] != "process":
        return {"Process": process["type"]}
    return {"Path": process["path"]["type"], "Prediction": process["parameterization"]["type"]}


def _how_to_sample(record: Json) -> str:
    codec, conditions = record["codec"]["type"], [each["type"] for each in record["conditions"]]
    if "history" in conditions:
        return _FORECAST
    if conditions not in ([], ["text"]):
        return _CONDITIONAL
    if codec == "undecoded":
        return _LATENTS
    is_float = codec in ("standardised", "float_vae")
    dtype = "float32, " if is_float else "uint8, " if _is_of_images(record) else ""
    return _SAMPLE.format(
        flag='--prompt="a photo" ' if conditions else "",
        argument='prompt="a photo", ' if conditions else "",
        ending="png" if _is_of_images(record) else "npz",
        result=f"{dtype}shape {(16, *map(int, record['image_shape']))}",
    )


def _is_of_images(record: Json) -> bool:
    """Only a generative model records its kind of example. The others take images."""
    return len(record["image_shape"]) == 3 and record.get("kind", _IMAGE)["type"] == "image"


def for_stock_pipeline(record: Json, params: Params, arguments: Json) -> Card:
    """Returns the card of a folder of diffusers' own classes, and a call with those arguments."""
    card = for_generator(record, params, imported=True)
    return card._replace(use=_pipeline_call(arguments, trust=False), library=_DIFFUSERS)


def for_custom_pipeline(record: Json, params: Params, model: Description) -> Card:
    """Its code holds nothing that a user wrote: a class is given by number."""
    arguments: Json = {"labels": [0]} if model.class_names else {}
    shapes = []
    for condition, stored in zip(model.conditions, record["conditions"], strict=True):
        mean = stored.get("mean")
        source = "source.npy" if mean else "source.png"
        examples = {"prompt": "a photo", "source": source, "mask": "mask.png", "vectors": mean}
        for name in condition.inputs:
            arguments[name] = examples[name]
            shapes.append(f"{name} ({' × '.join(map(str, condition.input_shape(name))) or 'text'})")
    needs = "PyTorch and diffusers 0.35 or later"
    needs += ", and transformers 4.55 or later for the text" * ("prompt" in arguments)
    card = for_generator(record, params)
    facts = {**card.facts, "Inputs": ", ".join(shapes)} if shapes else card.facts
    use = _pipeline_call(arguments, trust=True) + _CUSTOM_PIPELINE.format(needs=needs)
    return card._replace(facts=facts, use=use, library=_DIFFUSERS)


def _pipeline_call(arguments: Json, *, trust: bool) -> str:
    call = ", ".join(f"{name}={json.dumps(value)}" for name, value in arguments.items())
    return _PIPELINE.format(trust=", trust_remote_code=True" * trust, arguments=call)


def for_onnx(
    model: Description, params: Params, inputs: Sequence[OnnxInput], *, has_guide: bool = False
) -> Card:
    """Returns the card of a traced sampler, whose settings are the model's."""

    def row(name: str, dtype: str, shape: tuple[int, ...], meaning: str) -> str:
        sizes = " × ".join(map(str, ("batch", *shape[1:]))) if shape else "a scalar"
        return f"| {_as_text(name)} | {dtype} | {sizes} | {_as_text(meaning)} |"

    result = "the data's own units" if model.is_float else "whole numbers from 0 to 255"
    result += ", and NaN where the data never had a value" * bool(model.never_observed.any())
    rows = [row(*each[:4]) for each in inputs]
    rows.append(row("samples", "float32", (1, *model.image_shape), f"the output, in {result}"))
    lines = (f"    {json.dumps(each.name)}: {each.code}," for each in inputs)
    card = for_generator(without_local_paths(model.to_json()), params)
    facts, guidance = dict(card.facts), model.sampler.guidance
    settings = {
        "away from a weaker model": has_guide,
        f"at timesteps {guidance.interval}": guidance.interval,
        f"on {guidance.channels} channels": guidance.channels,
        f"on {' and '.join(guidance.on or ())}": guidance.on,
    }
    for name in (name for name, solver in SOLVERS.items() if solver == model.sampler.solver):
        facts["Sampler"] = f"{name},{facts['Sampler'].partition(',')[2]}"
    facts["Sampler"] += "".join(f", {text}" for text, is_set in settings.items() if is_set)
    if (internal := model.sampler.internal_guidance.scale) != 1:
        facts["Sampler"] += f", internal guidance {internal}"
    use = _ONNX.format(inputs="\n".join(lines), table="\n".join(rows))
    use += _ONNX_TEXT * ("Text encoder" in facts)
    return card._replace(facts=facts, use=use, library=_ONNXRUNTIME)


def without_local_paths(record: Json) -> Json:
    """For an export that holds its autoencoder and its text encoder."""
    for part in record["codec"], *record["conditions"]:
        for key in part.keys() & {"source", "encoder"}:
            part[key] = "included" if files.absolute(part[key]).exists() else part[key]
    return record


def common_facts(record: Json, params: Params) -> dict[str, str]:
    shape = " × ".join(map(str, record["image_shape"]))
    if axes := record.get("kind", _IMAGE).get("axes"):
        shape += f" ({', '.join(map(str, axes))})"
    return {
        "Network": record["network"]["type"],
        "Parameters": f"{sum(leaf.size for leaf in jax.tree.leaves(params)):,}",
        "Images" if _is_of_images(record) else "Examples": shape,
    }


def _as_text(text: str) -> str:
    """Spells out whatever Markdown or HTML could read as markup, since names come from users."""
    markup = r"[\x00-\x1f<>&\[\]\\`*~|#!$:@{}]|\b_+|_+\b|(?<=www)\."
    return re.sub(markup, lambda found: "".join(f"&#{ord(c)};" for c in found[0]), text)

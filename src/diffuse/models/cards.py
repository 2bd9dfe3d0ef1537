"""Model cards: the README.md of an export, in the form that Hugging Face shows."""

import re
from collections.abc import Mapping
from typing import Any

import jax

_CLASSES_SHOWN = 100
_CARD = """\
---
library_name: diffuse
tags:
- jax
- {tag}
---

# {name}

{summary} It is stored for `diffuse`, a trainer for image diffusion models on JAX.

| | |
|---|---|
{table}

## Use

`MODEL` is this folder, or the name of this repository.

{use}

## Training data, licence and limits

Not recorded here. {advice}
"""
_SAMPLE = """\
```sh
diffuse sample MODEL --num=16 --out=samples.png
```

```python
import diffuse

images = diffuse.load("MODEL").sample(num=16, seed=0)  # uint8, NHWC
```"""
_PREPARE = """\
```sh
diffuse prepare IMAGES SHARDS --codec=MODEL
```"""
_TORCHVISION = """\
The tensors have torchvision's names, and there is no classifier. For a ResNet-50:

```python
import safetensors.torch
import torch
import torchvision

model = torchvision.models.resnet50()
model.fc = torch.nn.Identity()
model.load_state_dict(safetensors.torch.load_file("MODEL/model.safetensors"))
```

It reads pixels in [0, 1] with ImageNet's normalisation."""
_SLOTS = """\
`model.safetensors` holds the parameters of a `diffuse.nn.SlotAutoencoder`, and `model.json` its
settings. It reads NHWC pixels in [0, 1], and draws from the random stream `slots`."""
_OWN_ADVICE = "Before you share this model, state its data, its licence and what it is fit for."
_IMPORTED_ADVICE = "The weights come from another project's checkpoint, whose licence applies."


def for_generator(record: Mapping[str, Any], params: Any, name: str, *, imported: bool) -> str:
    """Returns the card of the generative model whose `model.json` is `record`."""
    process, sampler, classes = record["process"], record["sampler"], record["class_names"]
    listed = ", ".join(map(str, classes[:_CLASSES_SHOWN]))
    listed += ", …" if len(classes) > _CLASSES_SHOWN else ""
    facts = {
        **_common_facts(record, params),
        "Path": process["path"]["type"],
        "Prediction": process["parameterization"]["type"],
        "Codec": record["codec"].get("source", record["codec"]["type"]),
        "Sampler": f"{sampler['solver']['type']}, {sampler['steps']} steps, "
        f"guidance {sampler['guidance']['scale']}",
        "Classes": f"{len(classes)} ({listed})" if classes else "none",
    }
    return _CARD.format(
        tag="diffusion",
        name=_as_text(name),
        summary=f"{'A class-conditional' if classes else 'An unconditional'} image generator.",
        table=_table(facts),
        use=_SAMPLE,
        advice=_IMPORTED_ADVICE if imported else _OWN_ADVICE,
    )


def for_decoder(record: Mapping[str, Any], tree: Any, name: str) -> str:
    """Returns the card of the RAE decoder whose `model.json` is `record`."""
    return _CARD.format(
        tag="autoencoder",
        name=_as_text(name),
        summary="The decoder of a representation autoencoder: it draws DINOv2's tokens as pixels.",
        table=_table({**_common_facts(record, tree["params"]), "Encoder": record["encoder"]}),
        use=_PREPARE,
        advice=_OWN_ADVICE,
    )


def for_backbone(record: Mapping[str, Any], tensors: Mapping[str, Any], name: str) -> str:
    """Returns the card of the DetCon backbone whose `model.json` is `record`."""
    params = [value for key, value in tensors.items() if key.endswith((".weight", ".bias"))]
    blocks = ", ".join(map(str, record["network"]["blocks"]))
    return _CARD.format(
        tag="image-feature-extraction",
        name=_as_text(name),
        summary="An image encoder, trained without labels by DetCon-B.",
        table=_table({**_common_facts(record, params), "Blocks": blocks}),
        use=_TORCHVISION,
        advice=_OWN_ADVICE,
    )


def for_slots(record: Mapping[str, Any], params: Any, name: str) -> str:
    """Returns the card of the slot autoencoder whose `model.json` is `record`."""
    attention = record["network"]["attention"]
    slots = {"Slots": str(attention["num_slots"]), "Invariance": attention["invariance"]}
    return _CARD.format(
        tag="image-segmentation",
        name=_as_text(name),
        summary="An autoencoder that splits images into objects, by Slot Attention.",
        table=_table(_common_facts(record, params) | slots),
        use=_SLOTS,
        advice=_OWN_ADVICE,
    )


def _common_facts(record: Mapping[str, Any], params: Any) -> dict[str, str]:
    return {
        "Network": record["network"]["type"],
        "Parameters": f"{sum(leaf.size for leaf in jax.tree.leaves(params)):,}",
        "Images": " × ".join(map(str, record["image_shape"])),
    }


def _table(facts: Mapping[str, str]) -> str:
    return "\n".join(f"| {label} | {_as_text(value)} |" for label, value in facts.items())


def _as_text(text: str) -> str:
    """Spells out whatever Markdown or HTML could read as markup, since names come from users."""
    markup = r"[\x00-\x1f<>&\[\]\\`*~|#!$:@{}]|\b_+|_+\b|(?<=www)\."
    return re.sub(markup, lambda found: "".join(f"&#{ord(c)};" for c in found[0]), text)

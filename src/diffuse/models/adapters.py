"""Which weights of a base model get adapters, and the model that the two make."""

import hashlib
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from diffuse.models.description import Description
from diffuse.models.model import Model
from diffuse.models.weight_transfer import inherited, shapes_of
from diffuse.nn import low_rank
from diffuse.nn.protocol import traits_of
from diffuse.utils.trees import Json, Params


def initial(key: jax.Array, base: Description, own: Description, rank: int, source: str) -> Params:
    """Returns adapters that change nothing.

    Matrices and kernels get factors. What is new or has grown, and the classes, are trained whole.
    """
    kept = jax.eval_shape(lambda params: inherited(base, params, own, source), shapes_of(base))
    before, kept, wanted = map(traverse_util.flatten_dict, (shapes_of(base), kept, shapes_of(own)))
    table = traits_of(own.network).class_table
    fresh = traverse_util.flatten_dict(own.init_params(key)) if wanted.keys() - kept else {}
    changes: dict[tuple[str, ...], Any] = {}
    for number, (path, weight) in enumerate(sorted(wanted.items())):
        if path not in kept:
            changes[path] = fresh[path]
        elif path == table or path not in before or before[path].shape != weight.shape:
            changes[path] = jnp.zeros(weight.shape)
        elif weight.ndim > 1:
            changes[path] = low_rank.factors(jax.random.fold_in(key, number), weight.shape, rank)
    return traverse_util.unflatten_dict(changes)


def merged(base: Model, own: Description, adapters: Params, source: str) -> Model:
    """Returns an ordinary model, which needs its base no more."""
    under, over = jax.device_get((inherited(base.description, base.params, own, source), adapters))
    return Model(own, low_rank.merged(under, over))


def sha256(model: Model) -> str:
    """Hashes the weights and the names of their classes. A run and its export agree in it."""
    total = hashlib.sha256(json.dumps(model.class_names).encode())
    for name, value in sorted(traverse_util.flatten_dict(model.params, sep=".").items()):
        total.update(f"{name}{value.shape}".encode())
        total.update(np.ascontiguousarray(value, np.float32).data)
    return total.hexdigest()


def what_changed(then: Json, now: Json) -> str:
    """Compares two records of a frozen network."""
    key = next(k for k in then if k.endswith("sha256") and then[k] != now.get(k, then[k]))
    hashes = f"its hash is {now[key][:12]}, not {then[key][:12]}"
    if (step := then.get("saved_step")) and now.get("saved_step") not in (None, step):
        return (
            f"{now['source']} has changed: it was at step {step}, and is now at step "
            f"{now['saved_step']}."
        )
    return f"{now['source']} has changed, or is another model: {hashes}."

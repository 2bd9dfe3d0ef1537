"""The precision that networks compute in. Their parameters are always float32."""

import jax
import jax.numpy as jnp

from diffuse.errors import UserError, suggest

_DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}


def compute_dtype(name: str | None) -> jnp.dtype:
    """Returns the named dtype. `None` means bfloat16 on an accelerator and float32 on a CPU."""
    if name is None:
        name = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    if name not in _DTYPES:
        raise UserError(f"There is no network dtype {name!r}. {suggest(name, _DTYPES)}")
    return jnp.dtype(_DTYPES[name])

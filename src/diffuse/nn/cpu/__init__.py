"""Kernels in the forms that XLA's CPU backend runs fastest, in their gradients too.

Each gives the plain formula's result, up to rounding. Nothing here changes what a network is.
"""

import contextlib

import jax

_PLAIN = jax.make_user_context(default_value=False)


def plain_forms() -> contextlib.AbstractContextManager[None]:
    """Networks that are traced within it use none of these, as on an accelerator."""
    return _PLAIN(True)


def is_targeted() -> bool:
    """Whether what is being traced will run on XLA's CPU backend."""
    return jax.default_backend() == "cpu" and not _PLAIN.value

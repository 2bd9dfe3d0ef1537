"""Applies JAX's flags, and checks the devices."""

import importlib.util
import os

from diffuse.cli import cluster
from diffuse.cli.request import Request
from diffuse.errors import UserError, how_to_install, suggest
from diffuse.utils import runtime

_WAYS_TO_A_PLATFORM = {
    "cpu": "pass --jax_platforms=cpu.",
    "gpu": f"{how_to_install('cuda')}\nFor a V100, or a driver before 580, the extra is `cuda12`.",
    "tpu": how_to_install("tpu"),
}


def start(request: Request) -> None:
    if request.flags.deterministic:
        runtime.add_xla_flag("xla_gpu_deterministic_ops", "true")
    if request.flags.mode == "train_eval":
        # The trainer and the evaluator share the GPUs, so neither may take most of their memory.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    for name, text in request.jax_flags.items():
        if name == "jax_backend_target" and not importlib.util.find_spec("pathwaysutils"):
            raise UserError(
                "No installed backend uses --jax_backend_target, so it would be ignored. "
                "Remove it, or install the backend (pathwaysutils)."
            )
        if name not in jax.config.values:
            raise UserError(f"JAX has no flag --{name}. {suggest(name, jax.config.values)}")
        try:
            jax.config.update(name, _value(jax.config.meta[name][0], text))
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"--{name} cannot be {text!r} ({error}).") from error
    runtime.configure()
    cluster.join(request.flags)
    try:
        found = jax.default_backend()
    except RuntimeError as error:
        raise UserError(f"JAX cannot start its backend: {error}") from error
    wanted = request.flags.require_platform
    if wanted not in (None, found):
        fix = _WAYS_TO_A_PLATFORM[wanted]
        raise UserError(
            f"--require_platform={wanted}, and JAX found only a {found}. Drop the flag, or {fix}"
        )


def start_for_checks() -> None:
    """Starts JAX on the CPU alone, which leaves the accelerators to this process's children."""
    import jax

    jax.config.update("jax_platforms", "cpu")
    runtime.configure()


def _value(kind: type | str, text: str) -> object:
    if kind is bool:
        return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
    return int(text) if kind is int else float(text) if kind is float else text

"""What the PyTorch pipeline can run. Whatever is not listed here is refused by name."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from diffuse.errors import UserError
from diffuse.models import serialising
from diffuse.pretrained import pinning


class _Fields(NamedTuple):
    """The attributes that the pipeline reads, and the fields that change nothing besides."""

    read: str = ""
    spare: str = ""


_IMAGE = "shape mean std"
# A field may be listed only once `torch_pipeline/` honours it, and a test compares the two.
_PORTED = {
    "dit": _Fields(
        "patch width depth heads mlp_ratio learn_variance few_step rms_norm swiglu rope qk_norm "
        "head_depth head_width head_heads num_classes null_class text_depth condition_silu "
        "fourier_time head_projection time_period position_table rope_span inner_bias "
        "final_layer_norm bottleneck prefix_tokens prefix_from mlp_epsilon embedders_per_block "
        "auxiliary_after auxiliary_depth",
        "size dtype remat scan class_std",
    ),
    "unet": _Fields(
        "width multipliers blocks_per_level attention_levels num_classes null_class text_depth "
        "learn_variance design",
        "dropout dtype remat",
    ),
    "unet_design": _Fields(
        "divisor middle_divisor groups epsilon head_size scale_shift decoder_attention_levels "
        "down_convolutions up_convolutions down_padding project_resampled middle_blocks "
        "middle_attention middle_groups cosines_first time_shift embedding_width class_table "
        "centre_input"
    ),
    "process": _Fields("path parameterization clock time_range velocity_floor"),
    "linear_path": _Fields("noise_scale"),
    "cosine_path": _Fields(),
    "vp_path": _Fields("beta_min beta_max"),
    "discrete_path": _Fields("betas", "steps beta_min beta_max schedule table"),
    "edm_path": _Fields(spare="sigma_max"),
    "velocity": _Fields("towards_data"),
    "noise": _Fields(),
    "data": _Fields(),
    "v": _Fields(),
    "preconditioned": _Fields("data_deviation"),
    "linear_clock": _Fields("scale offset"),
    "log_noise_clock": _Fields(),
    "sampler": _Fields("solver steps grid guidance clip internal_guidance", "variants"),
    "guidance": _Fields("scale channels interval on"),
    "internal_guidance": _Fields("scale interval"),
    "uniform_grid": _Fields("shift last_step stop"),
    "karras_grid": _Fields("sigma_min sigma_max rho"),
    "respaced_grid": _Fields("integer_stride"),
    "spaced_grid": _Fields("spacing offset"),
    "euler": _Fields(),
    "heun": _Fields(),
    "euler_maruyama": _Fields("strength"),
    "ddim": _Fields("eta"),
    "ddpm": _Fields(),
    "dpmpp_2m": _Fields("eta"),
    "flow_map": _Fields(),
    "churn": _Fields("solver amount sigma_min sigma_max noise_scale"),
    "scheduler_ddim": _Fields("clip ends_at_data whole_stride"),
    "scheduler_ddpm": _Fields("clip variance"),
    "pixels": _Fields(),
    "standardised": _Fields("mean std"),
    "stable_diffusion_vae": _Fields(spare="source scaling_factor"),
    "vq_autoencoder": _Fields(spare="source scaling_factor"),
    "va_vae": _Fields(spare="source mean std"),
    "paired_image": _Fields(_IMAGE, "dropout"),
    "known_pixels": _Fields(_IMAGE, "dropout"),
    "low_resolution": _Fields(f"{_IMAGE} factor noise", "dropout"),
    "class_map": _Fields("shape ids", "dropout"),
    "vector": _Fields("mean std columns", "dropout optional"),
    "text": _Fields("max_tokens width", "dropout encoder"),
}
_PLAIN_EXPORT = "Leave out --format=diffusers, and load the export with diffuse."
_OTHER_SOLVER = 'Put another in its model.json, such as "solver": {"type": "heun"}.'


def record(value: Any, role: str) -> Any:
    """Returns the JSON from which the pipeline builds a block. `role` names it in a refusal."""
    if not dataclasses.is_dataclass(value):
        return np.asarray(value, object).tolist()
    stored = serialising.describe(value)
    kind = stored.pop("type")
    if kind not in _PORTED:
        fix = _OTHER_SOLVER if role == "solver" else _PLAIN_EXPORT
        raise UserError(f"The diffusers pipeline lacks the {role} {kind!r}. {fix}")
    read, spare = (names.split() for names in _PORTED[kind])
    used = [
        f.name
        for f in dataclasses.fields(value)
        if f.name in stored and getattr(value, f.name) != f.default
    ]
    if lacking := [name for name in used if name not in (*read, *spare, *pinning.KEYS)]:
        raise UserError(
            f"The diffusers pipeline lacks the option {lacking[0]!r} of the {role} {kind!r}. "
            + _PLAIN_EXPORT
        )
    return {"type": kind, **{name: record(getattr(value, name), name) for name in read}}

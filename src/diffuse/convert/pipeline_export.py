"""`diffuse export --format=diffusers`: a stock pipeline, or else one that carries its code.

That code is in `torch_pipeline/`, which diffuse ships as data and never imports.
"""

import ast
import contextlib
import dataclasses
import pathlib
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from diffuse import kinds
from diffuse.conditions import Text
from diffuse.conditions.protocol import null_of
from diffuse.convert import diffusers_pipelines, tensor_names
from diffuse.diffusion.process import Process
from diffuse.diffusion.sampling import SOLVERS
from diffuse.diffusion.solvers import FlowMap
from diffuse.errors import UserError
from diffuse.models import cards, serialising
from diffuse.models.description import Description
from diffuse.models.model import Model
from diffuse.nn.dit import SIZES, DiT
from diffuse.nn.protocol import traits_of
from diffuse.nn.unet import UNet
from diffuse.pretrained import frozen_weights, pinning
from diffuse.pretrained.vae import StableDiffusionVAE
from diffuse.utils import files
from diffuse.utils.trees import Json


class _Fields(NamedTuple):
    """The attributes that the pipeline reads, and the fields that change nothing besides."""

    read: str = ""
    spare: str = ""


_IMAGE = "shape mean std"
# What `torch_pipeline/` can run. Any other block, and any other field that is set, is refused.
_PORTED = {
    "dit": _Fields(
        "patch width depth heads mlp_ratio learn_variance few_step rms_norm swiglu rope qk_norm "
        "head_depth head_width head_heads num_classes null_class text_depth condition_silu "
        "fourier_time head_projection time_period position_table rope_span inner_bias "
        "final_layer_norm bottleneck prefix_tokens prefix_from mlp_epsilon embedders_per_block "
        "auxiliary_after auxiliary_depth",
        "size dtype remat scan class_std tokens token_dropout sparse_blocks dropout "
        "augmentation_input",
    ),
    "unet": _Fields(
        "width multipliers blocks_per_level attention_levels num_classes null_class text_depth "
        "learn_variance design",
        "dropout dtype remat augmentation_input",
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
_OTHER_FORMAT = "Export it with --format=onnx, which takes any model."
_OTHER_SOLVER = (
    'Put another in its model.json, such as "solver": {"type": "heun"}, or use --format=onnx.'
)
_CLASSES = {"dit": "DiT", "unet": "UNet", "scheduler": "DiffuseScheduler"}
_CODE = pathlib.Path(__file__).with_name("torch_pipeline")


def write_for_diffusers(model: Model, out: epath.PathLike) -> None:
    """Fills a new folder. It needs no PyTorch."""
    described = model.description
    _check_supported(described)
    # Any refusal comes before a download. No stock pipeline has what ours lacks.
    components, facts = _network(described) | _scheduler(described), _facts(described)
    with files.filling(out) as folder:
        record = cards.without_local_paths(described.to_json())
        if diffusers_pipelines.fits(described):
            arguments = diffusers_pipelines.write(model, folder)
            card = cards.for_stock_pipeline(record, model.params, arguments)
        else:
            _write_pipeline(model, components, facts, folder)
            card = cards.for_custom_pipeline(record, model.params, described)
        files.write_text(folder / "README.md", card.text(files.absolute(out).name))


def _check_supported(model: Description) -> None:
    """Refuses what `_PORTED` cannot express."""
    if model.kind != kinds.Image():
        raise _lacks(f"the kind of example {type(model.kind).__name__!r}")
    if len(model.image_shape) != 3:
        raise _lacks(f"examples of shape {model.image_shape}, which are not 2-D images")
    if not isinstance(model.process, Process):
        raise _lacks(f"the process {type(model.process).__name__!r}")
    if isinstance(model.network, DiT):
        patch, (rows, columns, _) = model.network.patch, model.shape
        if patch is None:
            raise _lacks("a patch that the option 'tokens' chooses")
        if not isinstance(patch, int):
            raise _lacks(f"a patch with a size for each axis, {patch}")
        if rows % patch or columns % patch:
            raise _lacks(f"padding, which a patch of {patch} needs on a {rows}×{columns} input")
    if isinstance(model.network, UNet):
        multiple, (rows, columns, _) = 2 ** (len(model.network.multipliers) - 1), model.shape
        if rows % multiple or columns % multiple:
            raise _lacks(f"padding, which this U-Net needs on a {rows}×{columns} input")
    if model.missing:
        raise _lacks("missing values, which this model's data had")
    for condition in model.conditions:
        if null_of(condition).any():
            raise _lacks(f"a null that is not zeros, which the condition {condition.name!r} has")


def _lacks(what: str, fix: str = _OTHER_FORMAT) -> UserError:
    return UserError(f"The diffusers pipeline lacks {what}. {fix}")


def _record(value: Any, role: str) -> Any:
    """Returns the JSON from which the pipeline builds a block. `role` names it in a refusal."""
    if not dataclasses.is_dataclass(value):
        return np.asarray(value, object).tolist()
    stored = serialising.describe(value)
    kind = stored.pop("type")
    if kind not in _PORTED:
        raise _lacks(f"the {role} {kind!r}", _OTHER_SOLVER if role == "solver" else _OTHER_FORMAT)
    read, spare = (names.split() for names in _PORTED[kind])
    for field in dataclasses.fields(value):
        is_set = field.name in stored and getattr(value, field.name) != field.default
        if is_set and field.name not in (*read, *spare, *pinning.KEYS):
            raise _lacks(f"the option {field.name!r} of the {role} {kind!r}")
    return {"type": kind, **{name: _record(getattr(value, name), name) for name in read}}


def _network(model: Description) -> Json:
    options = _record(model.network, "network")
    if (kind := options.pop("type")) == "dit":
        presets = zip(("width", "depth", "heads"), SIZES[model.network.size], strict=True)
        options |= {name: options[name] or preset for name, preset in presets}
    shapes = {condition.name: condition.encoded_shape() for condition in model.conditions}
    return {kind: {"options": options, "shape": model.shape, "condition_shapes": shapes}}


def _scheduler(model: Description) -> Json:
    defaults = _record(model.sampler, "sampler")
    defaults |= defaults.pop("guidance")
    internal = defaults.pop("internal_guidance")
    defaults |= {"internal_scale": internal["scale"], "internal_interval": internal["interval"]}
    del defaults["type"]
    solvers = {}
    for name in SOLVERS:
        solver = dataclasses.replace(model.sampler, solver=name).solver
        if traits_of(model.network).few_step or not isinstance(solver, FlowMap):
            with contextlib.suppress(UserError):  # A call that names it is then refused.
                solvers[name] = _record(solver, "solver")
    process = _record(model.process, "process")
    return {"scheduler": {"process": process, "defaults": defaults, "solvers": solvers}}


def _facts(model: Description) -> Json:
    conditions = {}
    for condition in model.conditions:
        fields = _record(condition, "condition")
        kind = fields.pop("type")
        conditions[condition.name] = {"type": kind, "inputs": condition.inputs, "fields": fields}
    return {
        "image_shape": model.image_shape,
        "codec": _record(model.codec, "codec"),
        "shape": model.shape,
        "any_size": model.any_size,
        "conditions": conditions,
        "droppable": model.droppable,
        "class_names": model.class_names,
    }


def _write_pipeline(model: Model, components: Json, facts: Json, folder: epath.Path) -> None:
    """`components` has the config of the network and of the scheduler, by their code's name."""
    index: Json = {"_class_name": ["pipeline", "DiffusePipeline"]}
    for name, config in components.items():
        part, prefix = ("scheduler", "scheduler_") if name == "scheduler" else ("network", "")
        index[part] = [f"diffuse_{name}", _CLASSES[name]]
        (folder / part).mkdir()
        files.write_text(folder / part / f"diffuse_{name}.py", _joined_code(f"torch_{name}"))
        config = {"_class_name": _CLASSES[name], **config}
        files.write_json(folder / part / f"{prefix}config.json", config)
    params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), model.params)
    params.get("conditions", {}).pop("augmentation", None)  # Its input is zero in sampling.
    tensors = tensor_names.to_theirs(params, {})
    frozen_weights.write(folder / "network" / frozen_weights.DIFFUSERS_FILE, tensors)

    index |= {name: [None, None] for name in ("vae", "text_encoder", "tokenizer")}
    if isinstance(codec := model.description.codec, StableDiffusionVAE):
        (folder / "vae").mkdir()
        codec.copy_to(folder / "vae")
        index["vae"] = ["diffusers", codec.CLASS_NAME]
    for condition in model.description.conditions:
        if isinstance(condition, Text):
            index |= _write_text_encoder(condition, folder)
    files.write_text(folder / "pipeline.py", _joined_code("torch_pipeline"))
    files.write_json(folder / "model_index.json", index | {"model": facts})


def _write_text_encoder(text: Text, folder: epath.Path) -> Json:
    encoder, tokenizer = folder / "text_encoder", folder / "tokenizer"
    encoder.mkdir()
    tokenizer.mkdir()
    text.opened().copy_to(encoder)
    (encoder / "tokenizer.json").rename(tokenizer / "tokenizer.json")
    # This class runs the file as it is. T5's class would rebuild it from the vocabulary.
    kind = "PreTrainedTokenizerFast"
    files.write_json(tokenizer / "tokenizer_config.json", {"tokenizer_class": kind})
    return {"text_encoder": ["transformers", "T5EncoderModel"], "tokenizer": ["transformers", kind]}


def _joined_code(name: str) -> str:
    """Returns a module's code, after that of the siblings that it needs, below all the imports.

    From a repository, diffusers fetches only one file of code for each component.
    """
    plain: set[str] = set()
    named: dict[str, set[str]] = {}
    bodies: dict[str, str] = {}

    def add(module: str, level: int = 1) -> str | None:
        file = _CODE.joinpath(*[".."] * (level - 1), f"{module.replace('.', '/')}.py")
        source = file.read_text(encoding="utf-8")
        tree = ast.parse(source)
        imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in imports:
            if isinstance(node, ast.Import):
                plain.add(ast.unparse(node))
            elif not node.level:
                named.setdefault(str(node.module), set()).update(map(ast.unparse, node.names))
            elif node.module not in bodies:
                add(str(node.module), node.level)
        bodies[module] = "\n".join(source.splitlines()[imports[-1].end_lineno :]).strip()
        return ast.get_docstring(tree)

    summary = add(name)
    lines = [f"from {module} import {', '.join(sorted(names))}" for module, names in named.items()]
    head = "\n".join([f'"""{summary}"""', "", *sorted(plain), *sorted(lines)])
    return "\n\n\n".join([head, *bodies.values()]) + "\n"

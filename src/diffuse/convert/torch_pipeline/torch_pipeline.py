"""Samples a model that was trained with `diffuse`."""

import json
from typing import Any, Optional

import numpy as np
import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image
from torch import Tensor

from .torch_inputs import CONDITIONS, IMAGE_MODES, Arrays, class_numbers
from .torch_saving import SavesItsCode

Labels = dict[str, Tensor]


class DiffusePipeline(SavesItsCode, DiffusionPipeline):
    """`model` holds the shapes, classes, conditions and codec."""

    _optional_components = ["vae", "text_encoder", "tokenizer"]  # noqa: RUF012

    # Before 0.37, diffusers cannot read `X | None` in this signature.
    def __init__(
        self,
        network: torch.nn.Module,
        scheduler: Any,
        vae: Optional[torch.nn.Module] = None,  # noqa: UP045
        text_encoder: Optional[torch.nn.Module] = None,  # noqa: UP045
        tokenizer: Any = None,
        model: Optional[dict] = None,  # noqa: UP045
    ) -> None:
        super().__init__()
        if model is None:
            raise ValueError("Give `model`, as model_index.json holds it.")
        self.register_modules(network=network, scheduler=scheduler, vae=vae)
        self.register_modules(text_encoder=text_encoder, tokenizer=tokenizer)
        self.register_to_config(model=model)
        self.class_names = model["class_names"]
        self.conditions = {
            name: CONDITIONS[condition["type"]](**condition["fields"])
            for name, condition in model["conditions"].items()
        }

    @torch.no_grad()
    def __call__(
        self,
        *,
        labels: Any = None,
        prompt: str | list[str] | None = None,
        negative_prompt: str | list[str] | None = None,
        cut_prompts: bool = False,
        source: Any = None,
        mask: Any = None,
        vectors: Any = None,
        batch_size: int | None = None,
        noise: Tensor | None = None,
        step_noise: Tensor | None = None,
        generator: torch.Generator | list[torch.Generator] | None = None,
        solver: str | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        guidance_channels: int | None = None,
        guidance_interval: tuple[float, float] | None = None,
        guidance_on: str | list[str] | None = None,
        internal_guidance: float | None = None,
        output_type: str | None = None,
        return_dict: bool = True,
    ) -> ImagePipelineOutput | tuple:
        """Samples images. Conditions repeat cyclically, and settings default to the model's.

        Args:
            labels: Class numbers or names. By default all classes, or beside other
                conditions the null class.
            cut_prompts: Cuts a prompt that is too long for the model, which is otherwise refused.
            source: PIL images, files, arrays (channels last) or tensors (channels first).
            mask: In the same forms: a class map, or for inpainting, white where to inpaint.
            vectors: One vector or several, in the data's own units.
            batch_size: By default one image for each row of `noise`, or of the longest condition.
            noise: Unit Gaussian start noise, NCHW.
            step_noise: The same for each step, for a solver that adds noise as it goes.
            guidance_scale: 1 is none.
            guidance_on: The names of the conditions to guide on. The class is `label`.
            internal_guidance: The scale of guidance away from an early head. 1 is none.
            output_type: `pil`, `np` (NHWC), `pt` (NCHW), or `latent` for the solver's output.
                Arrays run from 0 to 1, or are in a float model's own units.
        """
        output_type = self.checked_output_type(output_type)
        sampler = self.scheduler.sampler(
            solver=solver,
            steps=num_inference_steps,
            scale=guidance_scale,
            channels=guidance_channels,
            interval=guidance_interval,
            on=[guidance_on] if isinstance(guidance_on, str) else guidance_on,
            internal_scale=internal_guidance,
        )
        if sampler.internal_scale != 1 and not self.network.config.options.get("auxiliary_after"):
            raise ValueError("This model has no early head. Leave out `internal_guidance`.")
        given = self.parsed(labels, prompt=prompt, source=source, mask=mask, vectors=vectors)
        if negative_prompt is not None:
            if "text" not in self.conditions:
                raise ValueError("This model has no use for `negative_prompt`.")
            name = "negative_prompt"
            given[name] = self.conditions["text"].parse(name, negative_prompt)
        for name in () if cut_prompts else given.keys() & {"prompt", "negative_prompt"}:
            self.conditions["text"].check_length(given[name], self.tokenizer)

        if batch_size is None:
            lists = [v for name, v in given.items() if name != "labels" or labels is not None]
            batch_size = max(map(len, lists), default=1) if noise is None else len(noise)
        if batch_size < 1:
            raise ValueError(f"`batch_size` must be at least 1, not {batch_size}.")
        if isinstance(generator, list) and len(generator) != batch_size:
            raise ValueError(f"There are {len(generator)} generators for {batch_size} images.")
        given = {name: v[np.arange(batch_size) % len(v)] for name, v in given.items()}
        height, width, channels = self.config.model["shape"]
        if self.config.model["any_size"] and noise is not None and np.ndim(noise) == 4:
            height, width = np.shape(noise)[2:]
        shape = batch_size, channels, height, width
        noise = self.checked_noise("noise", noise, shape)
        step_noise = self.checked_noise("step_noise", step_noise, (sampler.steps, *shape))

        def fresh() -> Tensor:
            return randn_tensor(shape, generator, self.device, torch.float32)

        strong = self.encoded(given)
        x = sampler.sample(
            self.network,
            strong,
            self.weakened(strong, given, sampler),
            fresh() if noise is None else noise,
            lambda step: fresh() if step_noise is None else step_noise[step],
            self.progress_bar,
        )
        images = x if output_type == "latent" else self.finished(x, given, output_type)
        return ImagePipelineOutput(images=images) if return_dict else (images,)

    def checked_output_type(self, name: str | None) -> str:
        model = self.config.model
        is_bytes = "mean" not in model["codec"] and model["image_shape"][2] in IMAGE_MODES
        choices = ["pil"] * is_bytes + ["np", "pt", "latent"]
        if name not in (None, *choices):
            raise ValueError(f"This model has no output_type {name!r}. Choose from {choices}.")
        return name or choices[0]

    def checked_noise(self, name: str, noise: Any, shape: tuple[int, ...]) -> Tensor | None:
        if noise is None:
            return None
        if (found := tuple(np.shape(noise))) != shape:
            raise ValueError(f"`{name}` has shape {found}, not {shape}. Its images are NCHW.")
        return torch.as_tensor(noise, dtype=torch.float32, device=self.device)

    def parsed(self, labels: Any, **inputs: Any) -> Arrays:
        """Refuses a surplus or a missing input, and checks the others."""
        model = self.config.model
        takers = {i: name for name, c in model["conditions"].items() for i in c["inputs"]}
        given = {name: value for name, value in inputs.items() if value is not None}
        if "source" not in takers and "mask" in takers.keys() - given.keys() and "source" in given:
            given["mask"] = given.pop("source")  # A class map is the source of its image.
        takes = [*takers, *["labels"] * bool(self.class_names)]
        for name in {*given, *["labels"] * (labels is not None)} - {*takes}:
            raise ValueError(f"This model has no use for `{name}`. It takes {takes or 'none'}.")
        for name in takers.keys() - given.keys():
            raise ValueError(f"This model needs `{name}`. It takes {takes}.")

        given = {name: self.conditions[takers[name]].parse(name, v) for name, v in given.items()}
        if labels is not None:
            given["labels"] = class_numbers(labels, self.class_names)
        elif self.class_names and not takers:
            given["labels"] = np.arange(len(self.class_names))
        elif "label" in model["droppable"]:
            given["labels"] = np.array([len(self.class_names)])
        elif self.class_names:
            raise ValueError("This model was trained with a label on every image. Give `labels`.")
        return given

    def encoded(self, given: Arrays) -> Labels:
        labels = {name: self.encoded_condition(name, given) for name in self.conditions}
        if self.class_names:
            labels["label"] = torch.tensor(given["labels"], dtype=torch.long, device=self.device)
        return labels

    def encoded_condition(self, name: str, given: Arrays) -> Tensor:
        values = self.conditions[name].encode(given, self).astype(np.float32)
        return torch.from_numpy(values).to(self.device)

    def weakened(self, labels: Labels, given: Arrays, sampler: Any) -> Labels | None:
        """Returns what guidance moves away from."""
        droppable, has_negative = self.config.model["droppable"], "negative_prompt" in given
        for name in set(sampler.on or ()) - set(droppable):
            raise ValueError(f"This model cannot guide on {name!r}. Choose from {droppable}.")
        if has_negative and (sampler.scale == 1 or "text" not in (sampler.on or ["text"])):
            raise ValueError("`negative_prompt` needs guidance on the text. Try guidance_scale=2.")
        if sampler.scale == 1:
            return None
        if not droppable:
            raise ValueError("This model was not trained for guidance. Set guidance_scale=1.")
        weak = dict(labels)
        for name in sampler.on or droppable:
            weak[name] = torch.full_like(weak[name], len(self.class_names) * (name == "label"))
        if has_negative:
            weak["text"] = self.encoded_condition("text", {"prompt": given["negative_prompt"]})
        return weak

    def decoded(self, x: Tensor) -> Tensor:
        config = self.vae.config
        mean = x.new_tensor(config.get("latents_mean") or [0.0])[:, None, None]
        std = x.new_tensor(config.get("latents_std") or [1.0])[:, None, None]
        latents = x * std / config.scaling_factor + mean + (config.get("shift_factor") or 0.0)
        return self.vae.decode(latents.to(self.vae.device, self.vae.dtype)).sample

    def finished(self, x: Tensor, given: Arrays, output_type: str) -> Any:
        codec = self.config.model["codec"]
        x = x if codec["type"] in ("pixels", "standardised") else self.decoded(x)
        images = x.permute(0, 2, 3, 1).float().cpu().numpy()
        if not np.isfinite(images).all():
            raise ValueError("The samples hold NaN or infinity. Try less guidance, or float32.")
        if is_float := "mean" in codec:
            images = images * np.float32(codec["std"]) + np.float32(codec["mean"])
        else:
            images = (127.5 * images + 127.5).clip(0, 255)
        for condition in self.conditions.values():
            images = condition.impose(images, given)
        if output_type == "pil":
            levels = np.rint(images).clip(0, 255).astype(np.uint8)
            return [Image.fromarray(i[..., 0] if i.shape[-1] == 1 else i) for i in levels]
        images = (images if is_float else (images / 255).clip(0, 1)).astype(np.float32)
        if output_type == "np":
            return images
        return torch.from_numpy(images).permute(0, 3, 1, 2).to(x.device)

    def to_json_string(self) -> str:
        """Names the files in the folder, where diffusers would name its cached copies of them."""
        index = json.loads(super().to_json_string())
        index["_class_name"] = [self.code_file.removesuffix(".py"), index["_class_name"]]
        for name in ("network", "scheduler"):
            index[name][0] = index[name][0].rpartition(".")[2]
        index.pop("_name_or_path", None)
        return json.dumps(index, indent=2) + "\n"

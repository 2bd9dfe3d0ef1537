"""azula's posterior samplers on a released DDPM, for `restoring`. It needs PyTorch and azula."""

from typing import Any

import diffusers
import numpy as np
import torch
from azula import denoise, guidance, sample
from azula.linalg.covariance import IsotropicCovariance


class Released(denoise.Denoiser):
    """It takes and gives flat images, since azula's solvers work along the last axis.

    Attributes:
        grid: Equal steps in azula's time are those of the `chain`, or of the `level` σ/(α + σ),
            which starts half a step in, as in diffuse.
        clip: Holds the predicted image within [-1, 1], as azula's own plugin for ADM does.
    """

    def __init__(self, source: str) -> None:
        super().__init__()
        pipeline = diffusers.DDPMPipeline.from_pretrained(source)
        self.unet = pipeline.unet.requires_grad_(False).to(memory_format=torch.channels_last)
        self.side = self.unet.config.sample_size
        self.grid, self.clip, self.steps = "level", False, 1
        self._decay = np.append(0, -np.log(pipeline.scheduler.alphas_cumprod.double().numpy()))

    def schedule(self, t: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        decay = np.interp(self._position(t), np.arange(len(self._decay)), self._decay)
        return torch.tensor(np.exp(-decay / 2)).float(), torch.tensor(
            -np.expm1(-decay)
        ).sqrt().float()

    def forward(self, x: torch.Tensor, t: torch.Tensor) -> denoise.DiracPosterior:
        alpha, sigma = self.schedule(t)
        images = x.reshape(len(x), self.side, self.side, -1).movedim(-1, 1)
        noise = self.unet(images, torch.tensor(self._position(t) - 1).float()).sample
        data = (x - sigma * noise.movedim(1, -1).flatten(1)) / alpha
        return denoise.DiracPosterior(data.clip(-1, 1) if self.clip else data)

    def _position(self, t: torch.Tensor) -> float:
        length, time = len(self._decay) - 1, float(t)
        if self.grid == "chain":
            return time * length
        time = min(time, 1 - 0.5 / self.steps)
        decay = np.log1p((time / max(1 - time, 1e-7)) ** 2)
        return float(np.interp(decay, self._decay, np.arange(length + 1)))


def restore(
    model: Released, measured: np.ndarray, matrix: np.ndarray, std: float, seed: int, **chosen: Any
) -> np.ndarray:
    """The operator applies `matrix` along both sides. Returns NHWC pixels from 0 to 1."""
    along = torch.tensor(matrix, dtype=torch.float32)

    def operator(x: torch.Tensor) -> torch.Tensor:
        planes = x.reshape(len(x), model.side, model.side, -1).movedim(-1, 1)
        return (along @ planes @ along.T).movedim(1, -1).flatten(1)

    # The operator keeps a constant, so it is the same on pixels from -1 to 1.
    given, variance = (torch.tensor(2 * measured - 1).float().flatten(1), operator), (2 * std) ** 2
    model.grid, model.clip, model.steps = chosen["grid"], chosen["clip"], chosen["steps"]
    method, steps = chosen["method"], {"steps": chosen["steps"], "silent": True}
    if method == "dps":
        # Its norm is over the whole batch, which divides each image's step by about this much.
        zeta = chosen["strength"] * len(measured) ** 0.5
        sampler = guidance.DPSSampler(model, *given, zeta, **steps)
    else:
        if method == "mmps":
            noise = IsotropicCovariance(variance)
            guided = guidance.MMPSDenoiser(model, *given, noise, iterations=chosen["iterations"])
        elif method == "diffpir":
            guided = guidance.DiffPIRDenoiser(model, *given, variance, chosen["strength"], "cg", 16)
        else:
            guided = guidance.TMPDenoiser(model, *given, variance)
        sampler = sample.DDIMSampler(guided, eta=chosen["eta"], **steps)
    torch.manual_seed(seed)
    x = sampler(sampler.init((len(measured), model.side**2 * measured.shape[-1])))
    return (x.reshape(len(x), model.side, model.side, -1).numpy() + 1) / 2

"""diffusers' `DDPMScheduler` and `DDIMScheduler` as a process and a sampler, and back."""

import numpy as np

from diffuse.diffusion import parameterizations
from diffuse.diffusion.clocks import LinearClock
from diffuse.diffusion.grids import SPACINGS, SpacedGrid
from diffuse.diffusion.paths import DiscretePath
from diffuse.diffusion.process import Process
from diffuse.diffusion.sampling import Sampler
from diffuse.diffusion.schedulers import SchedulerDDIM, SchedulerDDPM
from diffuse.errors import UserError
from diffuse.models.convert.diffusers_config import Config, are, is_number

SOLVERS = {"DDPMScheduler": "ddpm", "DDIMScheduler": "ddim"}
_SCHEDULES = {"linear": "linear", "scaled_linear": "quadratic", "squaredcos_cap_v2": "cosine"}
_PREDICTIONS = {
    "epsilon": parameterizations.Noise(),
    "sample": parameterizations.Data(),
    "v_prediction": parameterizations.V(),
}
_VARIANCES = {
    "fixed_small": -1.0,
    "fixed_small_log": -1.0,
    "fixed_large": 1.0,
    "learned_range": None,
}
# A β of 1 leaves no signal, which has no logarithm. This one is 1 in float32.
_GREATEST_BETA = 1 - 1e-10


def read(config: Config, steps: int) -> tuple[Process, Sampler]:
    """Either class's keys are read from both, since diffusers makes one from the other's config."""
    if config.kind not in tuple(SOLVERS):
        raise UserError(
            f"{config.where} describes a {config.kind}, which is not supported. If the model was "
            "trained on DDPM's chain, save it with `DDIMScheduler.from_config(scheduler.config)`."
        )
    path = _read_path(config)
    prediction = _PREDICTIONS[config.choice("prediction_type", *_PREDICTIONS)]
    spacing, offset = (
        config.choice("timestep_spacing", *SPACINGS),
        config.count("steps_offset", 0, 0),
    )
    grid = SpacedGrid(spacing, offset if spacing == "leading" else 0)
    limit = config.positive("clip_sample_range", 1.0)
    clip = limit if config.flag("clip_sample", True) else None
    ddim = SchedulerDDIM(clip, config.flag("set_alpha_to_one", True), grid != SpacedGrid())
    ddpm = SchedulerDDPM(clip, _VARIANCES[config.choice("variance_type", *_VARIANCES)])
    config.choice("thresholding", False)
    config.without_effect("dynamic_thresholding_ratio", "sample_max_value")
    # Early releases saved these, and so does a scheduler that was made from PNDM's config.
    config.choice("predict_epsilon", True)
    config.choice("timestep_values", None)
    config.without_effect("tensor_format", "skip_prk_steps")
    config.finish()
    steps = max(min(steps, path.steps - grid.offset), 1)
    sampler = Sampler(SOLVERS[config.kind], steps, grid, variants=(("ddim", ddim), ("ddpm", ddpm)))
    return Process(path, prediction, _step_index(path)), sampler


def _step_index(path: DiscretePath) -> LinearClock:
    return LinearClock(float(path.steps), -1.0)


def _read_path(config: Config) -> DiscretePath:
    steps = config.count("num_train_timesteps", 1000)
    least, most = config.positive("beta_start", 1e-4, 1), config.positive("beta_end", 0.02, 1)
    schedule = config.choice("beta_schedule", *_SCHEDULES, "sigmoid", "laplace")
    given = config.take(
        "trained_betas",
        None,
        lambda betas: are(lambda b: is_number(b) and 0 < b <= 1)(betas) and len(betas) == steps,
        f"{steps} numbers between 0 and 1, one for each of num_train_timesteps",
    )
    ends_in_pure_noise = config.flag("rescale_betas_zero_snr", False)
    if given:
        betas = np.array(given)
    elif schedule == "sigmoid":
        betas = least + (most - least) / (1 + np.exp(-np.linspace(-6, 6, steps)))
    elif schedule == "laplace":
        betas = np.minimum(_betas_between(_laplace_signal(steps)), 0.999)
    else:
        path = DiscretePath(steps, least, most, _SCHEDULES[schedule])
        if not ends_in_pure_noise:
            return path
        betas = path.betas
    if ends_in_pure_noise:
        # Algorithm 1 of arXiv 2305.08891.
        alpha = np.sqrt(np.cumprod(1 - betas))
        alpha = (alpha - alpha[-1]) * alpha[0] / (alpha[0] - alpha[-1])
        betas = _betas_between(np.append(1, alpha**2))
    return DiscretePath(steps, table=tuple(np.minimum(betas, _GREATEST_BETA).tolist()))


def _laplace_signal(steps: int) -> np.ndarray:
    """α² at each step of diffusers' `laplace` schedule."""
    from_middle = 0.5 - np.linspace(0, 1, steps + 1)
    log_ratio = -np.copysign(0.5, from_middle) * np.log(1 - 2 * np.abs(from_middle) + 1e-6)
    return (1 + np.exp(-log_ratio)) ** -0.5


def _betas_between(signal: np.ndarray) -> np.ndarray:
    return 1 - signal[1:] / signal[:-1]

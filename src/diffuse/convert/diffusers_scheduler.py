"""diffusers' `DDPMScheduler` and `DDIMScheduler` as a process and a sampler, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diffuse.convert.diffusers_config import Config, are, is_number
from diffuse.diffusion import parameterizations
from diffuse.diffusion.parameterizations import LinearClock
from diffuse.diffusion.paths import DiscretePath
from diffuse.diffusion.process import Process
from diffuse.diffusion.sampling import Sampler
from diffuse.diffusion.solvers import SchedulerDDIM, SchedulerDDPM
from diffuse.diffusion.timesteps import SPACINGS, SpacedGrid, discrete_path
from diffuse.errors import UserError
from diffuse.utils.trees import Json

SOLVERS = {"DDPMScheduler": "ddpm", "DDIMScheduler": "ddim"}
_SCHEDULES = {"linear": "linear", "scaled_linear": "quadratic", "squaredcos_cap_v2": "cosine"}
_PREDICTIONS = {
    "epsilon": parameterizations.Noise(),
    "sample": parameterizations.Data(),
    "v_prediction": parameterizations.V(),
}
_VARIANCES: dict[str, Any] = {
    "fixed_small": -1,
    "fixed_small_log": -1,
    "fixed_large": 1,
    "learned_range": None,
}
# A β of 1 leaves no signal, which has no logarithm. This one is 1 in float32.
_GREATEST_BETA = 1 - 1e-10


def read(config: Config, solver: str, steps: int, has_variance: bool) -> tuple[Process, Sampler]:
    """Either class's keys are read from both, since diffusers makes one from the other's config."""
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
    ddpm = SchedulerDDPM(clip, _VARIANCES[_read_variance(config, solver, has_variance)])
    config.choice("thresholding", False)
    # diffusers no longer reads these, but early releases did, and the model was made with one.
    config.choice("predict_epsilon", True)
    config.choice("timestep_values", None)
    # What is left is that of the schedulers that this one was made from, which it keeps unread.
    steps = max(min(steps, path.steps - grid.offset), 1)
    sampler = Sampler(solver, steps, grid, variants=(("ddim", ddim), ("ddpm", ddpm)))
    return Process(path, prediction, _timestep_clock(path)), sampler


def check_start(process: Process, sampler: Sampler, where: str) -> None:
    """Pure noise predicts itself, and says nothing of the image (arXiv 2305.08891, 3.2)."""
    has_no_signal = discrete_path(process, "A scheduler").table[-1:] == (_GREATEST_BETA,)
    predicts_noise = process.parameterization == _PREDICTIONS["epsilon"]
    if has_no_signal and predicts_noise and sampler.grid(process, sampler.steps)[0] == 1:
        raise UserError(
            f"{where} starts from a timestep with no signal (rescale_betas_zero_snr, or a last β "
            'of 1), where prediction_type "epsilon" divides by zero. In a copy of the folder, set '
            'what the model was trained with: prediction_type "v_prediction", or '
            "rescale_betas_zero_snr false. If it was both as they are, set timestep_spacing "
            '"leading" in a DDIMPipeline.'
        )


def fits(process: Process, sampler: Sampler, passes_variance: bool) -> bool:
    """Whether one of the two schedulers takes the same steps.

    `passes_variance` is whether the pipeline would hand its scheduler a learned variance.
    """
    path, prediction, solver = process.path, process.parameterization, sampler.solver
    if not isinstance(path, DiscretePath) or prediction not in _PREDICTIONS.values():
        return False
    if not isinstance(sampler.grid, SpacedGrid) or sampler.clip:
        return False
    if not isinstance(solver, SchedulerDDIM | SchedulerDDPM):
        return False
    if passes_variance != (isinstance(solver, SchedulerDDPM) and solver.variance is None):
        return False
    name, config = to_config(process, sampler)
    again = read(Config(config, name), SOLVERS[name], sampler.steps, has_variance=True)[1]
    return again.solver == solver and process == Process(path, prediction, _timestep_clock(path))


def to_config(process: Process, sampler: Sampler) -> tuple[str, Json]:
    """Returns the class and the config. A key that only one class reads is left out by default."""
    grid: Any = sampler.grid
    chosen: Any = sampler.solver
    known = [SchedulerDDIM(), SchedulerDDPM(), *(solver for _, solver in sampler.variants), chosen]
    ddim = [solver for solver in known if isinstance(solver, SchedulerDDIM)][-1]
    ddpm = [solver for solver in known if isinstance(solver, SchedulerDDPM)][-1]
    path = discrete_path(process, "A scheduler")
    config = {
        "num_train_timesteps": path.steps,
        "beta_start": path.beta_min,
        "beta_end": path.beta_max,
        "beta_schedule": _key_of(path.schedule, _SCHEDULES),
        "trained_betas": list(path.table) or None,
        "prediction_type": _key_of(process.parameterization, _PREDICTIONS),
        "timestep_spacing": grid.spacing,
        "steps_offset": grid.offset,
        "clip_sample": chosen.clip is not None,
        "clip_sample_range": chosen.clip or 1.0,
    }
    if not ddim.ends_at_data:
        config["set_alpha_to_one"] = False
    if ddpm.variance != SchedulerDDPM().variance:
        config["variance_type"] = _key_of(ddpm.variance, _VARIANCES)
    return "DDIMScheduler" if chosen is ddim else "DDPMScheduler", config


def _key_of(value: object, table: Mapping[str, object]) -> str:
    return next(key for key in table if table[key] == value)


def _timestep_clock(path: DiscretePath) -> LinearClock:
    return LinearClock(float(path.steps), -1.0)


def _read_variance(config: Config, solver: str, has_variance: bool) -> str:
    kinds = [kind for kind, fixed in _VARIANCES.items() if has_variance or fixed is not None]
    if solver == "ddpm":
        return config.choice("variance_type", *kinds, None) or kinds[0]
    # DDIM does not read it, so it may be any other scheduler's.
    given = config.take("variance_type", None, lambda _: True, "anything")
    return given if given in kinds else kinds[0]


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

"""Carries noise to images, with any path, parameterization, grid and solver."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from diffusers import SchedulerMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor

from .grids import GRIDS
from .process import PROCESS_PARTS, Prediction, Process
from .saving import SavesItsCode
from .solvers import SOLVERS, Step


def build(record: Any) -> Any:
    """Makes the object that a config describes by its `type` and its fields."""
    if not isinstance(record, dict):
        return record
    fields = {name: build(value) for name, value in record.items() if name != "type"}
    return (PROCESS_PARTS | GRIDS | SOLVERS)[record["type"]](**fields)


@dataclasses.dataclass
class Sampler:
    """Draws one batch. From `scale` on, the fields are those of the two guidances."""

    process: Process
    solver: Callable[..., Tensor]
    steps: int
    grid: Callable[..., Any]
    clip: bool
    scale: float
    channels: int | None
    interval: list[float] | None
    on: list[str] | None
    internal_scale: float
    internal_interval: list[float] | None

    def __post_init__(self) -> None:
        if not isinstance(self.steps, numbers.Integral) or self.steps < 1:
            raise ValueError(f"`num_inference_steps` must be 1 or more, not {self.steps!r}.")
        if not math.isfinite(self.scale):
            raise ValueError(f"`guidance_scale` must be finite, not {self.scale}.")
        if not math.isfinite(self.internal_scale):
            raise ValueError(f"`internal_guidance` must be finite, not {self.internal_scale}.")
        if self.channels is not None and self.channels < 1:
            raise ValueError(f"`guidance_channels` must be 1 or more, not {self.channels}.")
        if self.interval and (len(self.interval) != 2 or self.interval[0] > self.interval[1]):
            raise ValueError(f"`guidance_interval` is (lowest, highest), not {self.interval}.")

    def sample(
        self,
        network: Callable[..., Tensor],
        strong: dict,
        weak: dict | None,
        noise: Tensor,
        step_noise: Callable[[int], Tensor],
        progress_bar: Callable,
    ) -> Tensor:
        """Guides from the `weak` labels, if there are any, towards the `strong` ones."""
        both = weak and {name: torch.cat([strong[name], weak[name]]) for name in strong}
        lowest, highest = self.interval or (-math.inf, math.inf)

        def denoise(x: Tensor, t: Tensor, end: Tensor | None = None) -> Prediction:
            if both and lowest <= t <= highest:
                y, weak_y = self.output(network, torch.cat([x, x]), t, end, both).chunk(2)
                guided = min(self.channels or x.shape[1], x.shape[1])
                y[:, :guided] += (self.scale - 1) * (y - weak_y)[:, :guided]
            else:
                y = self.output(network, x, t, end, strong)
            prediction = self.process.separate(x, t, y)
            return self.process.clipped(x, t, prediction, 1.0) if self.clip else prediction

        times = torch.from_numpy(self.grid(self.process, self.steps)).float()
        x = noise * self.process.path.start_deviation(times[0])
        for index in progress_bar(range(self.steps)):
            step = Step(times[index], times[index + 1], step_noise(index), self.steps)
            x = self.solver(denoise, self.process, x, step)
        return x

    def output(
        self, network: Callable[..., Tensor], x: Tensor, t: Tensor, end: Tensor | None, labels: dict
    ) -> Tensor:
        """Calls the network in its own units. The solver works in float32, whatever its dtype."""
        path = self.process.path
        time = x.new_full([len(x)], float(self.process.clock(path, t)))
        span = None if end is None else x.new_full([len(x)], float(t - end))
        scaled = x * self.process.parameterization.input_scale(path, t)
        lowest, highest = self.internal_interval or (-math.inf, math.inf)
        if self.internal_scale != 1 and lowest <= t <= highest:
            return network(scaled, time, labels, span, self.internal_scale).float()
        return network(scaled, time, labels, span).float()


class DiffuseScheduler(SchedulerMixin, SavesItsCode):
    """`defaults` holds the model's own settings, and `solvers` those that can be asked for."""

    @register_to_config
    def __init__(self, process: dict, defaults: dict, solvers: dict) -> None:
        pass

    def sampler(self, solver: str | None = None, **changes: Any) -> Sampler:
        """Returns the defaults, with whichever changes are not `None`."""
        config = self.config
        if solver is not None and solver not in list(config.solvers):
            known = ", ".join(config.solvers)
            raise ValueError(f"This pipeline has no solver {solver!r}. Choose from: {known}.")
        changes["solver"] = config.solvers.get(solver)
        settings = config.defaults | {name: v for name, v in changes.items() if v is not None}
        return Sampler(build(config.process), **{name: build(v) for name, v in settings.items()})

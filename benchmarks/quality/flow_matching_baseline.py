"""The recipes of `flow_matching`'s two examples in the plane, and one tuned for these sets."""

import json
import sys
import time
from typing import NamedTuple

import numpy as np


class Recipe(NamedTuple):
    width: int
    layers: int
    activation: str
    batch: int
    rate: float
    solver_steps: int
    first_steps: int
    decay: bool = False


RECIPES = {
    "standalone_flow_matching.ipynb": Recipe(64, 3, "ELU", 256, 1e-2, 8, first_steps=2500),
    "2d_flow_matching.ipynb": Recipe(512, 4, "SiLU", 4096, 1e-3, 20, first_steps=100),
    "tuned": Recipe(64, 4, "ReLU", 512, 1e-2, 20, first_steps=500, decay=True),
}


def train(name: str, data: str, steps: str, seed: str, count: str, out: str) -> None:
    """Saves samples, and prints the processor seconds to the end of training."""
    import torch
    from flow_matching.path import CondOTProbPath
    from flow_matching.solver import ODESolver

    recipe, points, path = RECIPES[name], torch.from_numpy(np.load(data)), CondOTProbPath()
    torch.manual_seed(int(seed))
    layers: list[torch.nn.Module] = []
    for inputs in (3, *[recipe.width] * (recipe.layers - 1)):
        layers += torch.nn.Linear(inputs, recipe.width), getattr(torch.nn, recipe.activation)()
    network = torch.nn.Sequential(*layers, torch.nn.Linear(recipe.width, 2))

    def velocity(x: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        return network(torch.cat([x, t.expand(len(x))[:, None]], dim=1))

    optimizer = torch.optim.Adam(network.parameters(), recipe.rate, fused=recipe.decay)
    for step in range(int(steps)):
        if recipe.decay:
            optimizer.param_groups[0]["lr"] = recipe.rate * (1 - step / int(steps))
        batch = points[torch.randint(len(points), (recipe.batch,))]
        pair = path.sample(x_0=torch.randn_like(batch), x_1=batch, t=torch.rand(len(batch)))
        optimizer.zero_grad()
        (velocity(pair.x_t, pair.t) - pair.dx_t).square().mean().backward()
        optimizer.step()
    seconds = time.process_time()
    noise = torch.randn(int(count), 2)
    np.save(out, ODESolver(velocity).sample(noise, 1 / recipe.solver_steps, "midpoint").numpy())
    json.dump({"seconds": seconds}, sys.stdout)

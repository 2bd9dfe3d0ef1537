"""One loop that runs any solver over any grid."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from diffuse.diffusion.guidance import Denoiser, Guidance, InternalGuidance
from diffuse.diffusion.masking import Masking, Unmasking
from diffuse.diffusion.network import Batched, Count, Times
from diffuse.diffusion.process import CorruptionProcess, Prediction, Process
from diffuse.diffusion.solvers import (
    DDIM,
    DDPM,
    Churn,
    DPMSolverPP2M,
    Euler,
    EulerMaruyama,
    FlowMap,
    Heun,
    Memory,
    Solver,
    Step,
)
from diffuse.diffusion.timesteps import Grid, UniformGrid, padded
from diffuse.errors import UserError, suggest

_Carry = tuple[Batched, Memory]
_CORRECTIONS = 3
# What `--solver` and `aux.solver` accept. Any solver object works without being listed.
SOLVERS: dict[str, Solver] = {
    "euler": Euler(),
    "heun": Heun(),
    "euler_maruyama": EulerMaruyama(),
    "ddim": DDIM(),
    "ddpm": DDPM(),
    "dpmpp_2m": DPMSolverPP2M(),
    "dpmpp_2m_sde": DPMSolverPP2M(eta=1.0),
    "flow_map": FlowMap(),
    "churn": Churn(),
    "unmask": Unmasking(),
    "unmask_confident": Unmasking("confident"),
    "unmask_redraw": Unmasking(redraw=True),
}


def as_solver(solver: Solver | str) -> Solver:
    if not isinstance(solver, str):
        return solver
    if solver not in SOLVERS:
        raise UserError(f"There is no solver {solver!r}. {suggest(solver, SOLVERS)}")
    return SOLVERS[solver]


def check_solver(solver: Solver, process: CorruptionProcess) -> None:
    """Refuses, by its name, a shipped solver for Gaussian noise on masked tokens."""
    if isinstance(process, Masking) and type(solver).__module__ == Euler.__module__:
        name = next((n for n, known in SOLVERS.items() if known == solver), type(solver).__name__)
        raise UserError(
            f"The solver {name} removes Gaussian noise, and has no meaning for tokens. Choose "
            "unmask, unmask_confident or unmask_redraw."
        )


@dataclasses.dataclass(frozen=True)
class Sampler:
    """How a model is sampled.

    Attributes:
        solver: An object, or a name from `SOLVERS`.
        clip: Holds each predicted image within [-1, 1]. For models of pixels only.
        variants: Pairs of a name and the solver that it stands for with this model. An import
            from diffusers keeps its scheduler's settings for `ddim` and `ddpm` here.
    """

    solver: Solver | str = Euler()
    steps: int = 50
    grid: Grid = UniformGrid()
    guidance: Guidance = Guidance()
    clip: bool = False
    variants: tuple[tuple[str, Solver], ...] = ()
    internal_guidance: InternalGuidance = InternalGuidance()

    def __post_init__(self) -> None:
        own = (solver for name, solver in self.variants if name == self.solver)
        object.__setattr__(self, "solver", as_solver(next(own, self.solver)))
        if self.steps < 1:
            raise UserError(f"Sampling needs at least one step, not {self.steps}.")


def sample(
    denoise: Denoiser,
    process: CorruptionProcess,
    solver: Solver,
    times: Float[np.ndarray, " times"] | Float[Array, " times"],
    noise: Float[Array, "batch ..."],
    step_noise: Callable[[Integer[Array, ""]], Float[Array, "batch ..."]],
    steps: Count | None = None,
    start: Batched | None = None,
) -> Batched:
    """Carries the process's `noise` through the falling `times`.

    `step_noise(index)` gives the fresh noise of a step. The compiler drops the call for solvers
    that use none. With `steps` it stops after that many. That number may be traced, but then
    `jax.grad` cannot pass through the loop. `start` takes the place of the process's prior.
    """
    grid = jnp.asarray(times, noise.dtype)
    count = len(times) - 1 if steps is None else steps

    def advance(index: Integer[Array, ""], carry: _Carry) -> _Carry:
        step = Step(grid[index], grid[index + 1], step_noise(index), count)
        return solver.step(denoise, process, *carry, step)

    start = process.prior(noise, grid[0]) if start is None else start
    x, _ = jax.lax.fori_loop(0, count, advance, (start, solver.init(start)))
    return x


def invert(
    denoise: Denoiser,
    process: Process,
    solver: Solver,
    times: Float[Array, " times"],
    data: Batched,
    steps: Count,
) -> Batched:
    """Returns the unit noise that `sample` carries to `data`, with a solver that adds no noise.

    Each step is guessed by DDIM run backwards, and corrected by how far the solver then misses.
    """
    grid = jnp.asarray(times, data.dtype)

    def retreat(done: Integer[Array, ""], goal: Batched) -> Batched:
        step = Step(grid[steps - done - 1], grid[steps - done], jnp.zeros_like(goal), steps)
        parts = denoise(goal, jnp.maximum(step.end, process.time_range[0]))

        def correct(turn: Integer[Array, ""], x: Batched) -> Batched:
            return x + goal - solver.step(denoise, process, x, solver.init(x), step)[0]

        guess = process.noised(parts.data, parts.noise, step.t)
        return jax.lax.fori_loop(0, _CORRECTIONS, correct, guess)

    x = jax.lax.fori_loop(0, steps, retreat, data)
    return x / process.path.start_deviation(grid[0])


def adds_noise(sampler: Sampler, process: CorruptionProcess) -> bool:
    """Says whether the result may depend on more than the start noise."""
    if not isinstance(process, Process):
        return True
    times = sampler.grid(process, sampler.steps)
    ends = _try_solver(as_solver(sampler.solver), process, padded(times), len(times) - 1)
    first, second = np.asarray(ends)
    return not np.array_equal(first, second, equal_nan=True)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _try_solver(
    solver: Solver, process: Process, times: Float[Array, " times"], steps: Count
) -> Batched:
    """Samples one number twice, with the same start noise and different fresh noise."""

    def halves(x: Batched, t: Times, end: Times | None = None) -> Prediction:
        return Prediction(x / 2, x / 2)

    start, fresh = jnp.ones((2, 1, 1, 1)), jnp.arange(2.0).reshape(2, 1, 1, 1)
    return sample(halves, process, solver, times, start, lambda index: fresh, steps)

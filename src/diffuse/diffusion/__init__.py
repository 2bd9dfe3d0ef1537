"""The core that every method shares: processes, objectives, guidance and solvers."""

from diffuse.diffusion.alignment import Aligned
from diffuse.diffusion.clocks import Clock, LinearClock, LogNoiseClock
from diffuse.diffusion.codecs import Codec, Pixels, Standardised
from diffuse.diffusion.consistency import Consistency
from diffuse.diffusion.denoisers import (
    ConditionalDenoiser,
    Denoiser,
    Guidance,
    InternalGuidance,
    Wrapper,
)
from diffuse.diffusion.feature_matching import FeatureMatching
from diffuse.diffusion.grids import Grid, KarrasGrid, RespacedGrid, SpacedGrid, UniformGrid
from diffuse.diffusion.hybrid import Hybrid
from diffuse.diffusion.improved_meanflow import ImprovedMeanFlow
from diffuse.diffusion.meanflow import MeanFlow
from diffuse.diffusion.network import Network, Output, per_example
from diffuse.diffusion.objectives import (
    BalancedWeight,
    Batch,
    Denoising,
    LearnedWeight,
    Losses,
    LossWeight,
    Objective,
    VelocityWeight,
    drop_labels,
)
from diffuse.diffusion.parameterizations import (
    Data,
    Noise,
    Parameterization,
    Preconditioned,
    V,
    Velocity,
)
from diffuse.diffusion.paths import CosinePath, DiscretePath, EDMPath, LinearPath, Path, VPPath
from diffuse.diffusion.process import CorruptionProcess, Prediction, Process
from diffuse.diffusion.sampling import Sampler, sample
from diffuse.diffusion.schedulers import SchedulerDDIM, SchedulerDDPM
from diffuse.diffusion.solvers import (
    DDIM,
    DDPM,
    Churn,
    DPMSolverPP2M,
    Euler,
    EulerMaruyama,
    FlowMap,
    Heun,
    Solver,
    Step,
)
from diffuse.diffusion.times import (
    DiscreteTimes,
    LogitNormalTimes,
    LogNormalNoise,
    TimeDensity,
    UniformTimes,
)

__all__ = [
    "DDIM",
    "DDPM",
    "Aligned",
    "BalancedWeight",
    "Batch",
    "Churn",
    "Clock",
    "Codec",
    "ConditionalDenoiser",
    "Consistency",
    "CorruptionProcess",
    "CosinePath",
    "DPMSolverPP2M",
    "Data",
    "Denoiser",
    "Denoising",
    "DiscretePath",
    "DiscreteTimes",
    "EDMPath",
    "Euler",
    "EulerMaruyama",
    "FeatureMatching",
    "FlowMap",
    "Grid",
    "Guidance",
    "Heun",
    "Hybrid",
    "ImprovedMeanFlow",
    "InternalGuidance",
    "KarrasGrid",
    "LearnedWeight",
    "LinearClock",
    "LinearPath",
    "LogNoiseClock",
    "LogNormalNoise",
    "LogitNormalTimes",
    "LossWeight",
    "Losses",
    "MeanFlow",
    "Network",
    "Noise",
    "Objective",
    "Output",
    "Parameterization",
    "Path",
    "Pixels",
    "Preconditioned",
    "Prediction",
    "Process",
    "RespacedGrid",
    "Sampler",
    "SchedulerDDIM",
    "SchedulerDDPM",
    "Solver",
    "SpacedGrid",
    "Standardised",
    "Step",
    "TimeDensity",
    "UniformGrid",
    "UniformTimes",
    "V",
    "VPPath",
    "Velocity",
    "VelocityWeight",
    "Wrapper",
    "drop_labels",
    "per_example",
    "sample",
]

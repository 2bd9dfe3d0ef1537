"""Every extension of Kauldron: the trainer, its data, step, checkpoints, writer and evaluators."""

from diffuse.training import deferring
from diffuse.utils import runtime

# The settings must come before JAX starts its threads.
runtime.configure()
deferring.import_kauldron()

from diffuse.training.checkpointer import Checkpointer
from diffuse.training.evaluators.base import Evaluator, OnRequest, Result
from diffuse.training.evaluators.compression import Compression
from diffuse.training.evaluators.forecasts import Forecasts
from diffuse.training.evaluators.held_out import HeldOutBound, HeldOutLoss, Reconstructions
from diffuse.training.evaluators.sample_scores import (
    Fidelity,
    Memorisation,
    PromptScore,
    Scores,
    Spectra,
)
from diffuse.training.evaluators.samples import Samples
from diffuse.training.finetuning import FromModel, data_of, description_of, objective_of, reading_of
from diffuse.training.pipeline import Images
from diffuse.training.trainer import Trainer
from diffuse.training.transitions import Transitions
from diffuse.training.weight_decay import weight_decay_for
from diffuse.training.writer import WandbWriter
from diffuse.utils import lazy
from diffuse.utils.signals import Interrupted

_OF_PROJECTS = {
    "LinearProbe": "projects.detcon.evaluators",
    "NearestNeighbours": "projects.detcon.evaluators",
    "Segmentation": "projects.slots.segmentation",
}
__getattr__ = lazy.attributes(__name__, _OF_PROJECTS)

__all__ = [
    "Checkpointer",
    "Compression",
    "Evaluator",
    "Fidelity",
    "Forecasts",
    "FromModel",
    "HeldOutBound",
    "HeldOutLoss",
    "Images",
    "Interrupted",
    "LinearProbe",
    "Memorisation",
    "NearestNeighbours",
    "OnRequest",
    "PromptScore",
    "Reconstructions",
    "Result",
    "Samples",
    "Scores",
    "Segmentation",
    "Spectra",
    "Trainer",
    "Transitions",
    "WandbWriter",
    "data_of",
    "description_of",
    "objective_of",
    "reading_of",
    "weight_decay_for",
]

"""Every extension of Kauldron: the trainer, its data, step, checkpoints, writer and evaluators."""

from diffuse.training import deferring
from diffuse.utils import runtime

# The settings must come before JAX starts its threads.
runtime.configure()
deferring.import_kauldron()

from diffuse.training.checkpointer import Checkpointer
from diffuse.training.evaluators.against_truth import Fidelity, Spectra
from diffuse.training.evaluators.base import Evaluator, OnRequest, Result
from diffuse.training.evaluators.held_out_loss import HeldOutLoss
from diffuse.training.evaluators.prompt_score import PromptScore
from diffuse.training.evaluators.reconstructions import Reconstructions
from diffuse.training.evaluators.sampling import Memorisation, Samples, Scores
from diffuse.training.finetuning import FromModel, data_of, description_of, objective_of
from diffuse.training.pipeline import Images
from diffuse.training.signals import Interrupted
from diffuse.training.trainer import Trainer
from diffuse.training.weights_and_biases import WandbWriter
from diffuse.utils import lazy

_OF_PROJECTS = {
    "LinearProbe": "projects.detcon.evaluators",
    "NearestNeighbours": "projects.detcon.evaluators",
    "Segmentation": "projects.slots.segmentation",
}
__getattr__ = lazy.attributes(__name__, _OF_PROJECTS)

__all__ = [
    "Checkpointer",
    "Evaluator",
    "Fidelity",
    "FromModel",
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
    "WandbWriter",
    "data_of",
    "description_of",
    "objective_of",
]

"""Every extension of Kauldron: the trainer, its data, step, checkpoints, writer and evaluators."""

import os

from diffuse import runtime
from diffuse.training import deferring

# The settings must come before TensorFlow and JAX start their threads.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # It announces itself at any level.
# Should a user's code load TensorFlow, it must not claim the GPU memory that JAX needs.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
runtime.configure()
deferring.import_kauldron()

from diffuse.training.checkpointer import Checkpointer
from diffuse.training.evaluators.against_truth import Fidelity, Spectra
from diffuse.training.evaluators.base import Evaluator, Result
from diffuse.training.evaluators.held_out_loss import HeldOutLoss
from diffuse.training.evaluators.probing import LinearProbe, NearestNeighbours
from diffuse.training.evaluators.prompt_score import PromptScore
from diffuse.training.evaluators.reconstructions import Reconstructions
from diffuse.training.evaluators.sampling import Memorisation, Samples, Scores
from diffuse.training.evaluators.segmentation import Segmentation
from diffuse.training.finetuning import FromModel, data_of, description_of, objective_of
from diffuse.training.pipeline import Images
from diffuse.training.signals import Interrupted
from diffuse.training.trainer import Trainer
from diffuse.training.weights_and_biases import WandbWriter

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

"""Every extension of Kauldron: the trainer, its data, step, checkpoints, writer and evaluators."""

from diffuse import runtime

# The settings must come before TensorFlow and JAX start their threads.
runtime.configure()

import tensorflow as tf

from diffuse.training.checkpointer import Checkpointer
from diffuse.training.evaluator import Evaluator, Result
from diffuse.training.finetuning import FromModel, description_of
from diffuse.training.held_out import HeldOutLoss
from diffuse.training.pipeline import Images
from diffuse.training.probing import LinearProbe, NearestNeighbours
from diffuse.training.reconstructions import Reconstructions
from diffuse.training.sample_evaluators import Memorisation, Samples, Scores
from diffuse.training.segmentation import Segmentation
from diffuse.training.signals import Interrupted
from diffuse.training.trainer import Trainer
from diffuse.training.weights_and_biases import WandbWriter

# TensorFlow only writes event files here, and would otherwise claim the memory that JAX needs.
tf.config.set_visible_devices([], "GPU")

__all__ = [
    "Checkpointer",
    "Evaluator",
    "FromModel",
    "HeldOutLoss",
    "Images",
    "Interrupted",
    "LinearProbe",
    "Memorisation",
    "NearestNeighbours",
    "Reconstructions",
    "Result",
    "Samples",
    "Scores",
    "Segmentation",
    "Trainer",
    "WandbWriter",
    "description_of",
]

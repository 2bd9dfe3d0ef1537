"""Scores how well a text model's samples follow their prompts."""

import contextlib
import functools
from typing import Self

import numpy as np
from kauldron import kd

from diffuse.errors import UserError
from diffuse.pretrained.siglip import DEFAULT, Siglip
from diffuse.scores import prompts
from diffuse.training.evaluators.base import Result
from diffuse.training.evaluators.sampling import SamplingEvaluator
from diffuse.utils import files
from diffuse.utils.progress import warn


class PromptScore(SamplingEvaluator):
    """`siglip`: the similarity of samples to the held-out captions that they were drawn from.

    Beside it are `siglip_real`, of those captions' own images, and `siglip_shuffled`, of samples
    with other samples' captions.

    Attributes:
        siglip: A hub name or a `transformers` folder. With None it samples and scores nothing.
    """

    num_samples: int = 256
    siglip: str | None = DEFAULT

    def fingerprints(self, step: int) -> dict[str, str]:
        found = super().fingerprints(step)
        # A name stands for the same weights for ever, and to check would download them.
        if self._is_local:
            with contextlib.suppress(UserError):
                found["features"] = self._weights_sha256[:32]
        return found

    def check(self) -> None:
        if not any("prompt" in condition.inputs for condition in self.base_cfg.model.conditions):
            raise UserError(
                f"{self.name} compares samples with their prompts, and this model takes none. "
                "Remove it from cfg.evals, or train with --cfg=text."
            )
        super().check()
        prompts.check_pictures(self.base_cfg.train_ds.info)
        if self._is_local:
            self._open()

    def smoke_test(self) -> Self:
        return super().smoke_test().replace(siglip=None)

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        examples, rows = self.asked.examples, np.arange(self.num_samples)
        captions = [self.asked.inputs_at(row)["prompt"][0] for row in rows[:, None]]
        fake = prompts.Pairs(self.images(self.model(state, step)), captions)
        if self.siglip is None:
            return Result({"fake_pairs": sum(map(len, fake.captioned()))}, notes=self.example_notes)
        has_pixels = "image" in examples.info.fields
        real = prompts.Pairs.of(examples, captions[: len(examples)]) if has_pixels else None
        scores = prompts.score(real, fake, self._open())
        for warning in scores.warnings:
            warn(f"{warning}")
        notes = {"features": str(scores.provenance)} | self.example_notes
        return Result(scores.scalars, notes=notes)

    @property
    def _is_local(self) -> bool:
        return self.siglip is not None and files.absolute(self.siglip).exists()

    @functools.cached_property
    def _weights_sha256(self) -> str:
        return self._open().provenance.weights_sha256

    def _open(self) -> Siglip:
        """It is not kept, since training needs the memory that its weights would hold."""
        assert self.siglip is not None
        return Siglip(self.siglip, f"evals.{self.name}.siglip")

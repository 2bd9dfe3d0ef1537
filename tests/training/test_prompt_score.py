"""PromptScore draws from held-out captions, and scores samples and truths by those."""

import jax
import numpy as np
import pytest
import tiny
import tiny_siglip
import tiny_t5
from kauldron import konfig

import diffuse
from diffuse.data.dataset import stratified
from diffuse.pretrained.features.siglip import Siglip
from diffuse.training.evaluators import sample_scores

with konfig.imports(lazy=True):
    from diffuse import conditions, training

IMAGES = np.random.default_rng(0).integers(256, size=(20, 8, 8, 3), dtype=np.uint8)
TEXTS = np.array([f"photo {number}" for number in range(20)])
HELD_OUT = stratified(5, 20)


def untrained(folder, *, reads_text=True):
    """Returns the evaluator and a state."""
    np.savez(folder / "data.npz", images=IMAGES, texts=TEXTS)
    overrides = {"aux.data": str(folder / "data.npz"), "train_ds.hold_out": 5}
    cfg = diffuse.load_config("dit", tiny.OVERRIDES | overrides | {"workdir": str(folder / "run")})
    if reads_text:
        cfg.model.conditions = (
            conditions.Text(encoder=tiny_t5.write(folder / "t5"), max_tokens=6),
        )
    cfg.evals = {"siglip": training.PromptScore(num_samples=8, siglip=str(folder / "siglip"))}
    trainer = konfig.resolve(cfg)
    trainer.check()
    state = jax.tree.map(lambda x: np.full(x.shape, 0.01, np.float32), trainer.state_shapes)
    return trainer.evals["siglip"], state


def test_it_scores_held_out_captions_and_again_only_with_other_weights(tmp_path, monkeypatch):
    network = Siglip(tiny_siglip.write(tmp_path / "siglip"), "siglip")
    evaluator, state = untrained(tmp_path)
    row = evaluator.evaluate(state, 0)
    samples = np.concatenate(list(evaluator.images(evaluator.model(state, 0))))
    for name, images in ("siglip", samples), ("siglip_real", IMAGES[HELD_OUT]):
        matrix = tiny_siglip.similarities(network, images, np.resize(TEXTS[HELD_OUT], len(images)))
        assert row[name] == pytest.approx(np.diag(matrix).mean(), abs=1e-6)
    assert (row["fake_pairs"], row["real_pairs"], row["examples"]) == (8, 5, "5 held_out, repeated")
    assert row["features"] == str(network.provenance)

    assert evaluator.replace().recorded(0)
    tiny_siglip.write(tmp_path / "siglip", seed=1)
    assert evaluator.replace().recorded(0) is None

    monkeypatch.delattr(sample_scores, "Siglip")
    small = evaluator.base_cfg.smoke_test(str(tmp_path / "small")).evals["siglip"]
    assert small.measure(state, 0).scalars == {"fake_pairs": 8}


def test_a_model_that_takes_no_prompt_is_refused(tmp_path):
    with pytest.raises(diffuse.UserError, match="this model takes none"):
        untrained(tmp_path, reads_text=False)

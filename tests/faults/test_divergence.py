import dataclasses

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from kauldron import kd
from reference_run import rows, state

from diffuse.errors import RunFailure
from diffuse.runs import checkpoints


@dataclasses.dataclass(eq=True, frozen=True, kw_only=True)
class Poisoned(kd.losses.Loss):
    """Update 2 has no finite loss, update 4 no finite gradient, and from 7 on none has either."""

    values: kd.kontext.Key = "preds.loss"
    done: kd.kontext.Key = "step"

    def get_values(self, values, done):
        update = done + 1
        steep = jnp.sqrt(jnp.where(update == 4, 0, 1) * values)
        return values + 0 * steep + jnp.where((update == 2) | (update >= 7), jnp.nan, 0)


def test_bad_updates_are_skipped_and_counted_and_five_in_a_row_stop_the_run(tmp_path, capfd):
    overrides = {"num_train_steps": 40, "aux.checkpoint_every": 1, "checkpointer.max_to_keep": 10}
    overrides |= {"log_metrics_every": 1, "evals.samples.every": None}
    trainer = tiny.trainer(tmp_path, overrides)
    trainer = trainer.replace(train_losses={"loss": Poisoned()}, optimizer=optax.sgd(0.1, 0.9))

    trainer.replace(stop_after_steps=2).train()
    before, after = state(tmp_path, 1), state(tmp_path, 2)
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    counts = {f"collections.skipped_updates.{name}" for name in ("total", "in_a_row", "causes")}
    assert changed == {"step", *counts}
    assert "skipped by step 2: 1. In the latest, the loss was not" in capfd.readouterr().err

    with pytest.raises(RunFailure, match=r"the loss .* 5 updates in a row, from step 7 on.*rate"):
        trainer.train()
    assert "step 4: 2. In the latest, the gradient was not" in capfd.readouterr().err
    logged = rows(tmp_path)
    assert [row["skipped_updates"] for row in logged] == [0, 1, 1, 2, 2, 2, 3, 4, 5, 6, 7]
    assert logged[1]["loss"] is None
    assert logged[3]["loss"] > 0 and logged[3]["grad_norm"] is None
    assert checkpoints.checkpoint_steps(trainer.workdir) == [1, 2, 3, 5, 6]
    assert all(np.isfinite(array).all() for array in state(tmp_path, 6).values())

    # A finite gradient can still overflow a weight.
    last = trainer.checkpointer.restore(trainer.state_shapes)
    last.params["net"]["patches"]["bias"] += np.inf
    with pytest.raises(RunFailure, match="weights are not finite at step 7"):
        trainer.checkpointer.save(last, step=7)
    assert trainer.saved_step == 6


def test_an_update_that_is_not_finite_is_skipped_and_blamed_on_the_optimiser(tmp_path):
    overrides = {"num_train_steps": 40, "aux.checkpoint_every": 1, "evals.samples.every": None}
    optimizer = optax.sgd(lambda count: jnp.where(count < 2, 0.1, jnp.nan))
    trainer = tiny.trainer(tmp_path, overrides).replace(optimizer=optimizer)
    with pytest.raises(RunFailure, match=r"the update was not .* from step 3 on") as failure:
        trainer.train()
    assert "optimiser" in str(failure.value) and "learning rate" not in str(failure.value)
    assert trainer.saved_step == 2

"""Three learning rates. For a quick look, add --cfg.num_train_steps=300."""

from collections.abc import Iterator


def sweep() -> Iterator[dict[str, object]]:
    for rate in (1e-3, 4e-3, 1.6e-2):
        yield {"aux.learning_rate": rate}

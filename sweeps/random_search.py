"""Six random samples of learning rate and label dropout. Raise the count to add more."""

from collections.abc import Iterator

from diffuse import search


def sweep() -> Iterator[dict[str, object]]:
    space = {
        "aux.learning_rate": search.log_uniform(1e-3, 3e-2),
        "model.objective.label_dropout": search.uniform(0.05, 0.3),
    }
    return search.draw(6, space, seed=0)

"""Lets a config's weight decay follow the size of its data."""

from diffuse.training.pipeline import Images


def weight_decay_for(train_ds: Images, total: float, within: tuple[float, float]) -> float:
    """Returns `total` over the number of examples, as a prior on the weights would give.

    A network has room to learn a small table by heart, and its samples would be the table's rows.
    """
    return min(max(total / len(train_ds.dataset), within[0]), within[1])

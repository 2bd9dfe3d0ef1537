"""A model card describes examples of any rank, and any process."""

import dataclasses

import pytest

from diffuse import kinds
from diffuse.diffusion import Process, Standardised
from diffuse.diffusion.codecs import Undecoded
from diffuse.models import cards
from diffuse.models.description import Description
from diffuse.nn import DiT

FLOATS = Standardised((0.0, 0.0), (1.0, 1.0))


@dataclasses.dataclass(frozen=True)
class Masking:
    rate: float = 0.5


def card_of(shape, process=Process(), **fields):
    return cards.for_generator(Description(DiT(), process, shape, **fields).to_json(), {}).text("a")


@pytest.mark.parametrize(
    ("shape", "fields", "parts"),
    [
        ((8, 6, 3), {}, ["| Images | 8 × 6 × 3 |", "samples.png", "uint8, shape (16, 8, 6, 3)"]),
        ((8, 6, 2), {"codec": FLOATS}, ["image generator", "float32, shape (16, 8, 6, 2)"]),
        ((8, 6, 4), {"codec": Undecoded()}, ["no decoder", "--out=samples.npy"]),
    ],
)
def test_a_card_says_what_sampling_gives(shape, fields, parts):
    card = card_of(shape, **fields)
    assert [part for part in parts if part not in card] == []


@pytest.mark.parametrize("sizes", [{}, {"time": 9}, {"x": 5, "y": 4}, {"x": 5, "y": 4, "z": 3}])
def test_a_card_of_other_examples_names_their_axes_and_no_images(sizes):
    axes, shape = (*sizes, "channels"), (*sizes.values(), 2)
    card = card_of(shape, codec=FLOATS, kind=kinds.Array(axes))
    assert f"| Examples | {' × '.join(map(str, shape))} ({', '.join(axes)}) |" in card
    assert f"float32, shape {(16, *shape)}" in card and "--out=samples.npz" in card
    assert "image" not in card.lower()


def test_a_process_with_no_path_is_named():
    assert "| Path | linear_path |\n| Prediction | velocity |" in card_of((8, 8, 1))
    card = card_of((8, 8, 1), Masking())
    assert "Masking |" in card.partition("| Process |")[2] and "| Path |" not in card

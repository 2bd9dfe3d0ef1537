"""Choosing rows, and knowing their files."""

import numpy as np

from diffuse.data import open_dataset
from diffuse.data.dataset import stratified


def test_stratified_rows_follow_splitmix64():
    first_outputs = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    expected = [1000 * n + bits % 1000 for n, bits in enumerate(first_outputs)]
    assert stratified(3, 3000).tolist() == expected
    assert stratified(7, 7).tolist() == list(range(7))
    assert stratified(0, 7).tolist() == []


def test_stratified_rows_do_not_fall_in_step_with_a_cycle():
    rows = stratified(1000, 10_000)
    np.testing.assert_array_equal(rows // 10, np.arange(1000))
    assert np.abs(np.bincount(rows % 10) - 100).max() < 30


def test_names_follow_their_examples(write_folder, pictures):
    folder = write_folder({"a/0.png": pictures[0], "a/1.png": b"broken", "b/2.png": pictures[2]})
    dataset = open_dataset(folder, on_error="skip", masks="grid:2", extra_fields=["text"])
    assert dataset.names == ["a/0.png", "b/2.png"]
    assert dataset.subset([-1, 0]).subset([0]).names == ["b/2.png"]
    assert open_dataset("synthetic:2x2x1").subset([0]).names is None

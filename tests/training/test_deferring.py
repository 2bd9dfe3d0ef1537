"""Training loads no library that it does not use, and leaves each whole for those who do."""

import subprocess
import sys

import pytest
import tiny

from diffuse.training.deferring import deferred

PROGRAM = """
import sys
from diffuse.cli.main import main

assert main(["train", *sys.argv[1:], "--stop_at=2"]) == 0
assert main(["train", sys.argv[-1].replace("--workdir", "--resume")]) == 0
unused = "tensorflow tensorflow_datasets keras sklearn pandas matplotlib IPython cv2 torch"
unused += " submitit"  # It closes every logging handler as it loads.
assert not (loaded := set(unused.split()) & sys.modules.keys()), loaded

import keras, pandas, tensorflow as tf
from kauldron import kd

assert tf.keras.layers.ReLU is keras.layers.ReLU
assert keras.layers.ReLU()(tf.constant([-1.0, 2.0])).numpy().tolist() == [0, 2]
assert isinstance(tf.zeros(3), kd.typing.TfArray["3"])
assert isinstance(kd.inspect.get_batch_stats({"x": tf.ones(2).numpy()}), pandas.DataFrame)
assert kd.train.metric_writer.summaries.Histogram is kd.summaries.Histogram
"""


def test_a_run_loads_no_tensorflow_and_keras_still_works_after_it(tmp_path):
    command = [sys.executable, "-c", PROGRAM, *tiny.flags(tmp_path / "run")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def slow(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text("value = 3\ndef twice(x): return 2 * x")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("slow", None)


def test_a_deferred_module_loads_at_its_first_use(slow):
    with deferred({"slow": ["twice"]}):
        import slow as module
        from slow import twice
    assert "slow" not in sys.modules
    assert twice(x=4) == 8 and module.value == sys.modules["slow"].value == 3


def test_a_module_that_is_used_in_the_block_or_was_loaded_before_is_the_real_one(slow):
    with deferred({"slow": []}):
        from slow import twice
    real = sys.modules["slow"]
    with deferred({"slow": []}):
        import slow as module
    assert module is real is sys.modules["slow"] and twice is real.twice

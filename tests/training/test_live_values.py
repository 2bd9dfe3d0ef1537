"""A run whose code now reads other values is not the run that is asked for."""

import sys
import types

import numpy as np
import pytest
import tiny

import diffuse
from diffuse.runs import live_values

SCRIPT = """
import dataclasses, functools
import numpy as np
import knobs

@dataclasses.dataclass
class Settings:
    gain: float = 1.0

def scaled(x, by=1.0):
    return x * by

def closed(gain):
    return lambda x: x * gain

class Table:
    _GAINS = [1.0]

TABLE, ROWS, SETTINGS, UNUSED = {"gain": [1.0]}, np.ones(3), Settings(), 1
PARTIAL, CLOSED, RANDOM = functools.partial(scaled, by=1.0), closed(1.0), np.random.default_rng()

def darken(example, random):
    gain = TABLE["gain"][0] * ROWS[2] * SETTINGS.gain * Table._GAINS[0] * knobs.GAINS["a"]
    RANDOM.random()
    return example | {"image": CLOSED(PARTIAL(example["image"] * gain)).astype(np.uint8)}
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    (tmp_path / "knobs.py").write_text("GAINS = {'a': 1.0}\n")
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", module := types.ModuleType("__main__"))
    exec(compile(SCRIPT, tmp_path / "script.py", "exec"), vars(module))
    yield module
    del sys.modules["knobs"]


@pytest.mark.parametrize(
    ("statement", "changed"),
    [
        ("TABLE['gain'][0] = 0.5", ["TABLE"]),
        ("ROWS[2] = 0.5", ["ROWS"]),
        ("SETTINGS.gain = 0.5", ["SETTINGS"]),
        ("Table._GAINS[0] = 0.5", ["Table"]),
        ("knobs.GAINS['a'] = 0.5", ["knobs.GAINS"]),
        ("PARTIAL = functools.partial(scaled, by=0.5)", ["PARTIAL"]),
        ("CLOSED = closed(0.5)", ["CLOSED"]),
        ("UNUSED, RANDOM, SETTINGS = 2, np.random.default_rng(), Settings()", []),
    ],
)
def test_a_change_is_found_wherever_the_code_reads_it(script, statement, changed):
    before = live_values.digests(["__main__:darken"])
    exec(statement, vars(script))
    assert live_values.changed(before, live_values.digests(["__main__:darken"])) == changed


def test_a_stale_model_is_not_returned(script, tmp_path, monkeypatch):
    def train():
        overrides = {"train_ds.transform": script.darken, "evals": {}}
        return diffuse.train("dit", workdir=tmp_path / "run", overrides=tiny.OVERRIDES | overrides)

    # No reading of the code can see what a library keeps.
    monkeypatch.setenv("GAIN", "1")
    exec("import os\nCLOSED = lambda x: x * float(os.environ['GAIN'])", vars(script))
    np.testing.assert_equal(train().params, train().params)
    script.TABLE["gain"][0] = 0.5
    with pytest.raises(diffuse.UserError, match="TABLE: it has changed"):
        train()
    script.TABLE["gain"][0] = 1.0
    monkeypatch.setenv("GAIN", "0.5")
    with pytest.raises(diffuse.UserError, match=r"what train_ds\.transform does: it has changed"):
        train()

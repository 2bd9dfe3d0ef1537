"""`benchmarks.speed.features` names real commands, and its figures mean what they say."""

import importlib
import os
import shlex

import pytest
from exported_models import with_random_weights
from tiny import ROOT

from diffuse import diffusion
from diffuse.cli import main
from diffuse.cli.request import Request
from diffuse.models import export
from diffuse.models.description import Description
from diffuse.nn import DiT


@pytest.fixture
def features(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("benchmarks.speed.features")


def test_it_times_every_command_with_flags_and_fields_that_exist(features):
    timed = set()
    for feature in features.FEATURES.values():
        if not feature.command:
            continue
        name, *arguments = shlex.split(feature.command.format(n=2))
        module = importlib.import_module(f"diffuse.cli.commands.{name}{'_' * (name == 'import')}")
        flags = main._parse(name, module, arguments)
        if name == "train" and flags.cfg:
            data = Request.from_flags(flags).config().aux.data
            assert data == features.PHOTOS or flags.cfg in features.KINDS
        timed.add(name)
    assert timed == set(main._COMMANDS)


def test_a_feature_is_split_into_phases_through_both_interfaces(features, monkeypatch, capsys):
    guidance = diffusion.Guidance(2.0, interval=(0.0, 0.6))
    network = DiT(patch=8, width=8, depth=1, heads=1, num_classes=2, null_class=True)
    sampler = diffusion.Sampler(steps=4, guidance=guidance)
    shape = (*features.SIZE, 3)
    described = Description(network, diffusion.Process(), shape, ("a", "b"), sampler=sampler)
    export.write(with_random_weights(described), "run", {})
    os.mkdir(features.PHOTOS)  # Only training reads it.

    features.measure("sample:inpaint", "scenes:count=4", "processor")
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()]
    assert [row[2] for row in rows] == ["command", "Python"]
    command, python = ([[float(x) for x in cell.split(" / ")] for cell in r[3:]] for r in rows)
    start_up, compiling, _, _, (ratio,), megabytes = command
    # Each phase gets its time. Which is the longer depends on the machine and its load.
    assert min(start_up) > 0 and min(compiling) > 0 and ratio > 0
    assert min(megabytes) > 50 and python[0][0] > python[0][1]

    # Two of the four steps are guided.
    networks = importlib.import_module("benchmarks.speed.feature_networks")
    assert networks.sampling("run")[1] == networks._BATCH / 6

"""What TensorBoard and Weights & Biases get from a run that pauses, resumes and is scored."""

import importlib.util
import json
import re
import struct

import pytest
import tiny
from etils import epath

from diffuse.runs import metrics

HAS_WANDB = importlib.util.find_spec("wandb") is not None


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("dashboards")
    flags = ["--cfg.aux.guidance=2"] + ["--wandb=tests"] * HAS_WANDB
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("WANDB_MODE", "offline")
        environment.setenv("WANDB_ERROR_REPORTING", "false")
        for kind in ("CACHE", "CONFIG", "DATA"):
            environment.setenv(f"WANDB_{kind}_DIR", str(root / "home"))
        for more in (["--stop_at=4", "--cfg.aux.guidance=1.5"], [], ["--eval_names=fid"]):
            assert tiny.launch(root / "run", *flags, *more) == 0
        if HAS_WANDB:
            importlib.import_module("wandb").teardown()
    return epath.Path(root / "run")


def last(run, name):
    return [row[name] for row in metrics.read(run) if name in row][-1]


def test_a_run_ends_with_its_report(run):
    page = (run / "report.html").read_text()
    assert f"{last(run, 'fd_pixels_2'):.5g}" in page
    assert re.findall(r'data-step="(\d+)"', page) == ["4", "6"]


def test_tensorboard_joins_the_newest_hyperparameters_to_losses_and_scores(run):
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.plugins import base_plugin
    from tensorboard.plugins.hparams import hparams_plugin
    from werkzeug.test import Client

    events = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(run.parent))
    events.Reload()
    assert events.PluginRunToTagToContent("images").keys() == {"run/samples"}
    provider = data_provider.MultiplexerDataProvider(events, str(run.parent))
    routes = hparams_plugin.HParamsPlugin(base_plugin.TBContext(data_provider=provider))
    query = {"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 9}
    answer = Client(routes.get_plugin_apps()["/session_groups"]).post(json=query).json
    (trial,) = answer["sessionGroups"]
    assert (trial["hparams"]["aux.guidance"], trial["hparams"]["model.network"]) == (2, "DiT")
    values = {value["name"]["tag"]: value["value"] for value in trial["metricValues"]}
    for name in ("loss", "fd_pixels_2"):
        assert values[name] == pytest.approx(last(run, name))


def wandb_records(path):
    """The file is a LevelDB log: fragments of records, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, held = path.read_bytes(), 7, b""
    while position < len(data):
        if (left := -position % 2**15) < 7:
            position += left
        _, length, kind = struct.unpack_from("<IHB", data, position)
        held += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # A whole record, or a last fragment.
            yield Record.FromString(held)
            held = b""


@pytest.mark.skipif(not HAS_WANDB, reason="needs the `wandb` extra")
def test_wandb_gets_scalars_pictures_and_config_and_resumes_its_run(run):
    runs, rows = [], []
    for path in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        for record in wandb_records(path):
            if record.HasField("run"):
                runs.append(record.run)
            items = record.history.item
            rows.append({i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items})
    ids = {(each.project, each.job_type, each.run_id) for each in runs}
    assert sorted(each[:2] for each in ids) == [("tests", "eval"), ("tests", "train")]
    assert {item.key: item.value_json for item in runs[0].config.update}["aux.guidance"] == "1.5"
    for collection, name in (("train", "loss"), ("fid", "fd_pixels_2")):
        logged = {row["step"]: row[key] for row in rows if (key := f"{collection}/{name}") in row}
        assert logged == {row["step"]: row[name] for row in metrics.read(run) if name in row}
    pictures = {row["step"]: row["samples.path"] for row in rows if "samples.path" in row}
    assert pictures.keys() == {4, 6}
    assert all(list(run.glob(f"wandb/offline-run-*/files/{name}")) for name in pictures.values())

import huggingface_hub.constants
import pytest

from diffuse.errors import UserError
from diffuse.pretrained import hub

PATTERNS = ["config.json", "*.safetensors"]


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """An empty snapshot of `owner/model` in a private cache, with no network."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--owner--model", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    (repository / "snapshots" / commit).mkdir(parents=True)
    return repository / "snapshots" / commit


def test_a_folder_under_home_is_used_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "dino").mkdir()
    assert hub.locate("~/dino", PATTERNS) == tmp_path / "dino"
    with pytest.raises(UserError, match="There is no folder ~/other"):
        hub.locate("~/other", PATTERNS)


def test_a_cached_copy_needs_no_network(snapshot):
    (snapshot / "config.json").touch()
    (snapshot / "model.safetensors").touch()
    assert hub.locate("owner/model", PATTERNS) == snapshot


@pytest.mark.parametrize("name", ["owner/model", "owner/never-fetched"])
def test_a_partial_or_absent_copy_asks_for_a_local_folder(snapshot, name):
    (snapshot / "config.json").touch()
    with pytest.raises(UserError, match=f"hf download {name} --local-dir"):
        hub.locate(name, PATTERNS)

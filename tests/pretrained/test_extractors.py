import functools
import hashlib
import http.server
import pathlib
import threading

import numpy as np
import pytest

from diffuse.errors import UserError
from diffuse.pretrained import hub
from diffuse.pretrained.features import extractors, inception
from diffuse.pretrained.features.extractors import open_extractor
from diffuse.utils import files

CONTENT = bytes(range(256)) * 5000
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path` on the loopback interface, and yields the address of one file in it."""
    monkeypatch.setenv("DIFFUSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "weights.pth").write_bytes(CONTENT)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{running.server_port}/weights.pth"
        running.shutdown()


def test_a_download_is_cached_and_a_damaged_copy_replaced(server, tmp_path):
    def fetched():
        return pathlib.Path(hub.fetch(server, SHA256, otherwise=""))

    fetched().write_bytes(CONTENT[:100])
    assert fetched().read_bytes() == CONTENT
    (tmp_path / "weights.pth").unlink()
    assert fetched().read_bytes() == CONTENT


@pytest.mark.parametrize(("suffix", "cause"), [("", "wrong SHA-256"), (".absent", "404")])
def test_a_failed_inception_download_leaves_nothing(server, monkeypatch, suffix, cause):
    monkeypatch.setattr(extractors, "INCEPTION_URL", server + suffix)
    with pytest.raises(UserError, match=f"{cause}.*give its path"):
        open_extractor("inception")(np.zeros((1, 8, 8, 3), np.uint8))
    assert list(files.cache_dir("weights").iterdir()) == []


def test_downloaded_inception_weights_reach_the_network(server, tmp_path, monkeypatch):
    import safetensors.numpy

    content = safetensors.numpy.save({"classifier": np.float32([1, 2, 3])})
    (tmp_path / "weights.pth").write_bytes(content)
    monkeypatch.setattr(extractors, "INCEPTION_URL", server)
    monkeypatch.setattr(extractors, "INCEPTION_SHA256", hashlib.sha256(content).hexdigest())
    monkeypatch.setattr(inception, "arrange", dict)
    monkeypatch.setattr(inception, "forward", lambda weights, x: weights)
    outputs = open_extractor("inception")(np.zeros((1, 8, 8, 3), np.uint8))
    assert outputs["classifier"].tolist() == [1, 2, 3]


def test_plain_dinov2_is_the_standard_setting():
    spec = open_extractor("dinov2").spec
    assert (spec.source, spec.pixels, spec.width()) == ("facebook/dinov2-large", 224, 1024)


def test_pixel_features_are_block_means():
    images = np.random.default_rng(0).integers(0, 256, (3, 6, 10, 4), np.uint8)
    expected = images.reshape(3, 2, 3, 2, 5, 4).mean(axis=(2, 4)).transpose(0, 3, 1, 2) / 255
    features = open_extractor("pixels@2")(images)["pooled"]
    np.testing.assert_allclose(features, expected.reshape(3, -1), atol=1e-6)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("incepton", "Did you mean 'inception'"),
        ("dinov2-smal@56", "Did you mean 'dinov2-small'"),
        ("inception@pytorch", "Did you mean 'pytorch-fid'"),
        ("dinov2@large", "number of pixels"),
        ("pixels@0", "number of pixels"),
        ("dinov2-small@32", "multiple of 14"),
        ("weights/absent.pth", "no weight file"),
    ],
)
def test_bad_descriptions_fail_before_any_download(spec, message):
    with pytest.raises(UserError, match=message):
        open_extractor(spec)

"""Fixtures for what lies outside the repository, and the rule that CI may skip nothing."""

import ctypes
import gc
import os
import pathlib
import time

import pytest
import quick_settings
import shape_checks

from diffuse.utils import progress

ROOT = pathlib.Path(__file__).parent.parent
quick_settings.apply()
shape_checks.install()


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail if any test is skipped.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "torch" in item.fixturenames:
            item.add_marker("peer")


def pytest_collection_finish():
    gc.freeze()  # The libraries' objects stay to the end, so no collection need look at them.


def pytest_sessionfinish(session):
    # A worker of pytest-xdist has none, and leaves this to its parent.
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache."""
    os.environ["DIFFUSE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def warnings_on_stderr():
    """Tests read them as a command shows them."""
    with progress.plain_warnings():
        yield


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Compiled programs hold memory maps, and XLA crashes at Linux's limit of 65,530 for them."""
    maps = pathlib.Path("/proc/self/maps")
    if not maps.exists():
        return
    if maps.read_bytes().count(b"\n") > 35_000:
        import jax

        jax.clear_caches()
        gc.collect()
    # The commands tell glibc to keep what is freed, and two workers would fill the machine.
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


@pytest.fixture(scope="session")
def references():
    """The folder of values that other implementations gave."""
    return ROOT / "tests/reference"


@pytest.fixture(scope="session")
def shared():
    """The folder of outside data, beside the checkout."""
    folder = ROOT.parent / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("needs the data in ../shared")
    return folder


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch", reason="needs PyTorch, from the `peers` extra")


def downloaded(request, name, *other_files):
    """Returns a local folder with a model from the hub, or skips the test."""
    import huggingface_hub

    # A hub may be down for a moment, and in CI a skip is a failure.
    for pause in (0, 5, 20, 40) if request.config.getoption("--no-skips") else (0, 0):
        time.sleep(pause)
        try:
            return huggingface_hub.snapshot_download(
                name, allow_patterns=["*.json", "*.safetensors", *other_files], etag_timeout=10
            )
        except Exception as error:
            cause = type(error).__name__
    pytest.skip(f"needs to download {name} ({cause})")


@pytest.fixture(scope="session")
def dinov2_small(request):
    return downloaded(request, "facebook/dinov2-small")


@pytest.fixture(scope="session")
def sd_vae(request):
    return downloaded(request, "stabilityai/sd-vae-ft-mse")


@pytest.fixture(scope="session")
def flan_t5_small(request):
    return downloaded(request, "google/flan-t5-small")


@pytest.fixture(scope="session")
def siglip_base(request):
    return downloaded(request, "google/siglip-base-patch16-224", "spiece.model")


@pytest.fixture(scope="session")
def ddpm_cifar10(request):
    return downloaded(request, "google/ddpm-cifar10-32")

"""Small images, and the ways that people store them."""

import io
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def pictures():
    """Twelve different 6x8 colour images."""
    return np.random.default_rng(0).integers(256, size=(12, 6, 8, 3), dtype=np.uint8)


@pytest.fixture
def encode():
    def encode(image, format="PNG", **options):
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        file = io.BytesIO()
        image.save(file, format, **options)
        return file.getvalue()

    return encode


@pytest.fixture
def write_folder(tmp_path, encode):
    """Writes {relative path: pixels or bytes}, and returns the folder."""

    def write_folder(contents, name="images"):
        for path, content in contents.items():
            file = tmp_path / name / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content if isinstance(content, bytes) else encode(content))
        return tmp_path / name

    return write_folder


@pytest.fixture
def write_tar(tmp_path, encode):
    def write_tar(name, contents):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(path, "w:gz" if name.endswith("gz") else "w") as archive:
            for member, content in contents.items():
                data = content if isinstance(content, bytes) else encode(content)
                header = tarfile.TarInfo(member)
                header.size = len(data)
                archive.addfile(header, io.BytesIO(data))
        return path

    return write_tar


@pytest.fixture(params=["folder", "zip", "tar"])
def store(request, write_folder, write_tar):
    """Writes files as a folder and as archives, which follow the same rules."""

    def store(contents):
        if request.param == "tar":
            return write_tar("images.tgz", {f"./top/{k}": v for k, v in contents.items()})
        folder = write_folder(contents)
        if request.param == "folder":
            return folder
        return shutil.make_archive(str(folder), "zip", folder.parent, folder.name)

    return store


@pytest.fixture
def lay_out(store, pictures):
    """Stores a picture at each of the paths, in order, and any other files."""

    def lay_out(paths, others=None):
        texts = {k: v.encode() if isinstance(v, str) else v for k, v in (others or {}).items()}
        return store(dict(zip(paths.split(), pictures, strict=False)) | texts)

    return lay_out


@pytest.fixture
def assert_holds():
    def assert_holds(dataset, images, labels=None, class_names=()):
        batch = dataset.read(range(len(dataset)))
        np.testing.assert_array_equal(batch["image"], images, strict=True)
        expected = np.array([0] * len(images) if labels is None else labels, np.int32)
        np.testing.assert_array_equal(batch["label"], expected, strict=True)
        assert dataset.info.class_names == tuple(class_names)
        assert dataset.info.image_shape == images.shape[1:]

    return assert_holds

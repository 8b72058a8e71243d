"""A tiny data set in LSP's layout, whose images show where their joints are."""

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    """A data folder with 20 people. Joint 0 is a red spot, and its mirror, joint 5, a green one."""
    root = tmp_path_factory.mktemp("data")
    folder = root / "pose" / "lsp"
    (folder / "images").mkdir(parents=True)
    generator = np.random.default_rng(0)
    joints = generator.uniform((30, 30), (120, 170), (20, 14, 2))
    joints[:, 0] = generator.uniform((50, 70), (70, 130), (20, 2))
    joints[:, 5] = generator.uniform((80, 70), (100, 130), (20, 2))
    ys, xs = np.mgrid[:201, :150]
    for number, person in enumerate(joints, 1):
        pixels = np.zeros((201, 150, 3), np.uint8)
        for channel, (x, y) in enumerate(person[[0, 5]]):
            pixels[..., channel] = 255 * np.exp(-((xs - x) ** 2 + (ys - y) ** 2) / 72)
        path = folder / "images" / f"im{number:04}.jpg"
        Image.fromarray(pixels).save(path, quality=100, subsampling=0)
    flags = generator.integers(0, 2, (20, 14, 1))
    savemat(folder / "joints.mat", {"joints": np.concatenate((joints, flags), 2).T})
    return root

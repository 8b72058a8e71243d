"""From a saved model, an image and a box to joints and a covariance."""

import json

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from spatialvar_cuda.experiments.cli import main
from spatialvar_cuda.pose import (
    Crops,
    HourglassConfig,
    PoseDataError,
    PoseModel,
    Skeleton,
    draw_pose,
    read_lsp,
)


@pytest.fixture
def model():
    return PoseModel(HourglassConfig(14, 4, 1, 4, 2), margin=1.5).eval()


@pytest.fixture
def person(toy_data):
    return read_lsp(toy_data / "pose/lsp")[:1]


def test_prediction_is_in_image_pixels(model, person):
    crops, joints = Crops(person, 4, 1.5).batch([0])
    inside = model(crops)
    dist = model.train().predict(person.images[0], person.boxes[0])
    assert model.training
    # The labels say how heatmap pixels map to the image's.
    scale = np.ptp(person.joints[0, :, 0]) / np.ptp(joints[0, :, 0].numpy())
    want = (inside.mean.view(14, 2) - joints[0]) * scale + torch.from_numpy(person.joints[0])
    torch.testing.assert_close(dist.mean, want.flatten().float())
    want = inside.covariance_float64[0] * scale**2
    torch.testing.assert_close(dist.covariance_float64, want, rtol=1e-4, atol=1e-4)


def test_fixing_a_joint_moves_the_others(model, person):
    free = model.predict(person.images[0], person.boxes[0])
    fixed = model.predict(person.images[0], person.boxes[0], {"right_ankle": (60, 90)})
    covariance, mean = free.covariance_float64, free.mean.double()
    gain = covariance[2:, :2] @ covariance[:2, :2].inverse()
    want = mean[2:] + gain @ (torch.tensor([60, 90]) - mean[:2])
    assert fixed.mean[:2].tolist() == [60, 90]
    torch.testing.assert_close(fixed.mean[2:], want.float())
    assert (fixed.mean[2:] - free.mean[2:]).abs().max() > 1
    assert not fixed.covariance_matrix[:2].any()


def test_images_read_as_a_viewer_shows_them(person, tmp_path):
    model = PoseModel(HourglassConfig(14, 4, 1, 4, 2), "diagonal")
    with Image.open(person.images[0]) as file:
        image = file.copy()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    want = model.predict(image, person.boxes[0]).mean
    for other in (tmp_path / "turned.png", np.asarray(image), image.convert("RGBA")):
        assert torch.equal(model.predict(other, person.boxes[0]).mean, want)
    for other in (np.asarray(image) / 255, Image.new("I;16", image.size)):
        with pytest.raises(ValueError, match="uint8|8 bits"):
            model.predict(other, person.boxes[0])


def test_the_command_prints_what_the_saved_model_predicts(model, person, tmp_path, capsys):
    model.save(tmp_path / "model.pt")
    words = f"pose {tmp_path}/model.pt {person.images[0]} --box 30 30 90 140 --device cpu"
    assert main(f"{words} --fix neck 70 50 --picture {tmp_path}/pose.png".split()) == 0
    printed = json.loads(capsys.readouterr().out)
    want = model.predict(person.images[0], (30, 30, 90, 140), {"neck": (70, 50)})
    assert printed["joints"]["head_top"] == want.mean[-2:].tolist()
    assert printed["covariance"] == want.covariance_float64.tolist()
    with Image.open(tmp_path / "pose.png") as picture:
        assert picture.height == 512


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--box 0 0 0 0", "positive size"),
        ("--box 0 0 nan 5", "positive size"),
        ("--box 500 0 10 10", "outside the image of 150×201"),
        ("--box 0 0 9 9 --fix tail 1 1", "no joint 'tail'"),
        ("--box 0 0 9 9 --fix neck inf 1", "neck must be at a finite"),
        ("--box 0 0 9 9 --picture {image}", "would overwrite"),
        ("--box 0 0 9 9 --picture {model}", "unknown file extension"),
    ],
)
def test_the_command_names_bad_options(model, person, tmp_path, capsys, options, message):
    model.save(tmp_path / "model.pt")
    words = ("pose {model} {image} " + options).format(
        model=tmp_path / "model.pt", image=person.images[0]
    )
    assert main(words.split()) == 1
    assert message in capsys.readouterr().err


def test_other_files_are_refused_by_name(model, tmp_path):
    path = tmp_path / "model.pt"
    model.save(path)
    good, content = path.read_bytes(), torch.load(path)
    for spoil, message in (
        (lambda: path.write_bytes(good[: len(good) // 2]), "Cannot read"),
        (lambda: path.write_text("hello"), "Cannot read"),
        (lambda: torch.save(model.hourglass, path), "Cannot read"),  # It would need unpickling.
        (lambda: torch.save(model.state_dict(), path), "not a pose model"),
        (lambda: torch.save(content | {"version": 2}, path), "version 2"),
        (path.unlink, "No such file"),
    ):
        spoil()
        with pytest.raises(PoseDataError, match=message) as caught:
            PoseModel.load(path)
        assert str(path) in str(caught.value)


def test_an_ellipse_holds_its_probability():
    covariance = np.array([[900.0, 500.0], [500.0, 400.0]])
    blank, dot = Image.new("RGB", (256, 256)), Skeleton(("head",), ())
    picture = draw_pose(blank, dot, np.array([100.0, 140.0]), covariance, probability=0.9)
    draws = np.random.default_rng(0).multivariate_normal([100, 140], covariance, 5000)
    xs, ys = (2 * draws + 0.5).round().astype(int).clip(0, 511).T
    assert np.asarray(picture).any(2)[ys, xs].mean() == pytest.approx(0.9, abs=0.02)

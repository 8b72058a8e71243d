"""Crops move joints as they move pixels."""

import dataclasses

import numpy as np
import pytest
import torch

from spatialvar_cuda.pose import LSP_SKELETON, Augmentation, Crops, pck, read_lsp


@pytest.fixture
def people(toy_data):
    return read_lsp(toy_data / "pose/lsp")


def spots(crops):
    """The centres of the red and the green spot, ``(B, 2, 2)``, in heatmap pixels."""
    weights = (crops[:, :2] - crops[:, 2:] - 0.2).clamp(min=0)
    steps = torch.arange(crops.shape[-1])
    centres = torch.stack([(weights.sum(axis) * steps).sum(-1) for axis in (2, 3)], -1)
    return (centres / weights.sum((2, 3))[..., None] + 0.5) / 4 - 0.5


@pytest.mark.parametrize("size", [16, 64])
@pytest.mark.parametrize("flip", [None, 0.0, 1.0])
def test_joints_follow_the_pixels_and_a_flip_swaps_sides(people, size, flip):
    augmentation = None if flip is None else Augmentation(flip=flip)
    crops, joints = Crops(people, size).batch(range(8), augmentation)
    assert crops.shape == (8, 3, 4 * size, 4 * size)
    # An eighth of a crop pixel: a slip by half a pixel anywhere would fail.
    want = joints[:, [5, 0] if flip else [0, 5]]
    torch.testing.assert_close(spots(crops), want, atol=1 / 32, rtol=0)


def test_a_plain_crop_is_centred_with_its_margin(people):
    crops = Crops(people, 64, margin=1.75)
    joints = crops.joints()
    low, high = joints.amin(1), joints.amax(1)
    torch.testing.assert_close((low + high) / 2, torch.full((20, 2), 31.5))
    torch.testing.assert_close((high - low).amax(1), torch.full((20,), 64 / 1.75))
    assert torch.equal(crops.batch([3])[1][0], joints[3])


def test_unlabelled_joints_stay_so_and_joints_outside_become_so(people):
    people.joints[:, 1] = np.nan
    mirrored = Augmentation(scale=0, shift=0, rotation=0, flip=1)
    joints = Crops(people, 16).batch([0], mirrored)[1]
    assert joints[0].isnan().any(1).nonzero().tolist() == [[4]]
    joints = Crops(people, 16).batch([0], dataclasses.replace(mirrored, margin=(0.5, 0.5)))[1]
    assert 1 < joints[0, :, 0].isnan().sum() < 14
    assert not ((joints - 7.5).abs() > 8).any()


def test_augmentation_depends_on_seed_and_person_alone(people):
    cached, fresh = Crops(people, 16), Crops(people, 16, cache_bytes=0)
    first = cached.batch([4, 2], Augmentation(), (0, 1))[0][1]
    assert torch.equal(first, cached.batch([2], Augmentation(), (0, 1))[0][0])
    assert torch.equal(first, fresh.batch([2], Augmentation(), (0, 1))[0][0])
    assert not torch.equal(first, cached.batch([2], Augmentation(), (0, 2))[0][0])


def test_a_person_without_an_extent_is_named(people):
    people.joints[2, 1:] = np.nan
    with pytest.raises(ValueError, match=r"person 2 in .*im0003\.jpg"):
        Crops(people)


def test_pck_counts_in_torso_diameters():
    joints = torch.zeros(2, 14, 2)
    joints[:, LSP_SKELETON.index("left_shoulder")] = torch.tensor([30.0, 40.0])
    predicted = joints.clone()
    predicted[0, 0, 0], predicted[0, 1, 1] = 9.9, 10.1
    joints[0, 3] = joints[1, LSP_SKELETON.index("right_hip")] = torch.nan
    correct = pck(predicted, joints)
    assert correct[0, :4].nan_to_num(-1).tolist() == [1, 0, 1, -1]
    assert correct[1].isnan().all()

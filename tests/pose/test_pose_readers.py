"""The four readers, on files built from each layout and on the real sets."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from spatialvar_cuda.experiments.pose.data import load
from spatialvar_cuda.pose import (
    LSP_SKELETON,
    Crops,
    PoseDataError,
    read_coco,
    read_lsp,
    read_lspet,
    read_mpii,
)

MPII_NAMES = [
    *("right_ankle", "right_knee", "right_hip", "left_hip", "left_knee", "left_ankle"),
    *("pelvis", "thorax", "neck", "head_top", "right_wrist", "right_elbow", "right_shoulder"),
    *("left_shoulder", "left_elbow", "left_wrist"),
]


def write_images(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.new("RGB", (40, 40), "red").save(folder / name)


def write_lspet(folder, junk=-26.1, images=2):
    table = np.ones((14, 3, 2))
    table[:, :2] = np.arange(56).reshape(14, 2, 2) / 2
    table[3, :, 1] = junk, junk, 0
    write_images(folder / "images", *(f"im{i + 1:05}.jpg" for i in range(images)))
    savemat(folder / "joints.mat", {"joints": table})
    return table


def structs(*records):
    """A MATLAB struct array, 1×N."""
    array = np.empty((1, len(records)), [(field, object) for field in records[0]])
    for index, record in enumerate(records):
        array[0, index] = tuple(record.values())
    return array


def test_lsp_keeps_occluded_joints(toy_data):
    people = read_lsp(toy_data / "pose/lsp")
    assert people.joints.shape == (20, 14, 2)
    assert np.isfinite(people.joints).all()
    assert people.images[19].name == "im0020.jpg"


@pytest.mark.parametrize("junk", [np.nan, -1, 1e9])
def test_lspet_goes_by_the_flag(tmp_path, junk):
    want = write_lspet(tmp_path, junk)[:, :2].transpose(2, 0, 1)
    want[1, 3] = np.nan
    people = read_lspet(tmp_path)
    np.testing.assert_array_equal(people.joints, want)
    np.testing.assert_array_equal(people.boxes[1], [0.5, 1.5, 26, 26])


def test_mpii_mat_and_json_agree(tmp_path):
    """The .mat follows the release's description of its ``RELEASE`` struct."""

    def person(*ids):
        flags = [1, 0, "1", np.empty((0, 0))]
        points = [{"id": i, "x": i, "y": 20.5 - i, "is_visible": flags[i % 4]} for i in ids]
        return {
            "scale": 1.0,
            "annopoints": {"point": structs(*points)} if ids else np.empty((0, 0)),
        }

    annolist = structs(
        {"image": {"name": "a.jpg"}, "annorect": structs(person(*range(15, -1, -1)))},
        {"image": {"name": "b.jpg"}, "annorect": structs(person(), person(9, 6, 2), person(4))},
        {"image": {"name": "test.jpg"}, "annorect": structs({"scale": 1.0})},
        {"image": {"name": "nobody.jpg"}, "annorect": np.empty((0, 0))},
    )
    savemat(tmp_path / "mpii.mat", {"RELEASE": {"annolist": annolist, "img_train": [1, 1, 0, 1]}})
    records = [
        {
            "image": name,
            "joints": [[i, 20.5 - i] if i in ids else [-1, -1] for i in range(16)],
            "joints_vis": [int(i in ids) for i in range(16)],
        }
        for name, ids in (("a.jpg", range(16)), ("b.jpg", (9, 6, 2)))
    ]
    (tmp_path / "mpii.json").write_text(json.dumps([*records, {"image": "test.jpg"}]), "utf-8-sig")
    write_images(tmp_path, "a.jpg", "b.jpg")
    for name in ("mpii.mat", "mpii.json"):
        people = read_mpii(tmp_path / name, tmp_path)
        assert [image.name for image in people.images] == ["a.jpg", "b.jpg"]
        assert tuple(MPII_NAMES[int(x)] for x in people.joints[0, :, 0]) == LSP_SKELETON.names
        assert np.isfinite(people.joints[1, :, 0]).nonzero()[0].tolist() == [2, 13]
        assert people.joints[1, 13].tolist() == [9, 11.5]


def test_coco_keeps_occluded_joints_and_drops_crowds(tmp_path):
    person = {"image_id": 7, "category_id": 1, "keypoints": [0, 0, 0, 5, 6, 1, 20, 30, 2]}
    content = {
        "images": [{"id": 7, "file_name": "a.jpg"}],
        "categories": [
            {"id": 1, "keypoints": ["nose", "left_eye", "right_eye"], "skeleton": [[1, 3]]}
        ],
        "annotations": [person | {"iscrowd": 1}, person, person | {"keypoints": [0] * 9}],
    }
    (tmp_path / "coco.json").write_text(json.dumps(content))
    write_images(tmp_path, "a.jpg")
    people = read_coco(tmp_path / "coco.json", tmp_path)
    np.testing.assert_array_equal(people.joints, [[[np.nan, np.nan], [5, 6], [20, 30]]])
    assert (people.skeleton.mirror, people.skeleton.limbs) == ([0, 2, 1], ((0, 2),))


def test_a_missing_image_is_named_or_skipped(tmp_path):
    write_lspet(tmp_path, images=1)
    with pytest.raises(PoseDataError, match=r"im00002\.jpg is missing.*1 of 2"):
        read_lspet(tmp_path)
    assert len(read_lspet(tmp_path, skip_missing=True)) == 1


@pytest.mark.parametrize("kept", [0, 20, -8])
def test_a_broken_image_is_named(tmp_path, kept):
    write_lspet(tmp_path)
    path = tmp_path / "images/im00002.jpg"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(PoseDataError, match=r"im00002\.jpg"):
        Crops(read_lspet(tmp_path)).batch([0, 1])


@pytest.mark.parametrize("content", [None, b"", b"<html>Not found</html>", b"{}", b"[{}]", b"[1]"])
def test_bad_annotations_are_named(tmp_path, content):
    for path in (tmp_path / "joints.mat", tmp_path / "people.json"):
        if content is not None:
            path.write_bytes(content)
        for reader in (read_mpii, read_coco):
            with pytest.raises(PoseDataError, match=path.name):
                reader(path, tmp_path)
    with pytest.raises(PoseDataError, match=r"joints\.mat"):
        read_lsp(tmp_path)


def test_a_damaged_or_hdf5_mat_file_is_named(tmp_path):
    path = tmp_path / "joints.mat"
    savemat(path, {"joints": np.arange(420.0).reshape(3, 14, 10)}, do_compression=True)
    good = path.read_bytes()
    for content in (good[:-40], good[:140] + bytes(9) + good[149:], good[:124] + b"\0\2IM"):
        path.write_bytes(content)
        with pytest.raises(PoseDataError, match=r"joints\.mat"):
            read_lsp(tmp_path)


def test_mpii_splits_that_overlap_count_each_person_once(tmp_path):
    folder = tmp_path / "pose/mpii"
    write_images(folder / "images", "a.jpg", "b.jpg")
    a, b = (
        {"image": name, "joints": [[i, i] for i in range(16)], "joints_vis": [1] * 16}
        for name in ("a.jpg", "b.jpg")
    )
    (folder / "annotations").mkdir()
    for name, records in (("train", [a]), ("trainval", [a, b]), ("test", [{"image": "c.jpg"}])):
        (folder / f"annotations/mpii_{name}.json").write_text(json.dumps(records))
    savemat(folder / "annotations/mpii_gt_val.mat", {"pos_gt_src": np.zeros((16, 2, 1))})
    assert [image.name for image in load(["mpii"], tmp_path).images] == ["a.jpg", "b.jpg"]


def test_lspet_is_not_read_as_lsp(tmp_path):
    write_lspet(tmp_path)
    with pytest.raises(PoseDataError, match=r"got \(14, 3, 2\)"):
        read_lsp(tmp_path)


@pytest.mark.parametrize(
    ("name", "count", "labelled"), [("lsp", 2000, 28000), ("mpii", 5, 66), ("coco", 12, 181)]
)
def test_real_sets(data_dir, name, count, labelled):
    people = load([name], data_dir)
    assert (len(people), np.isfinite(people.joints[..., 0]).sum()) == (count, labelled)


def test_real_sets_merge_on_14_joints(data_dir):
    people = load(["lsp", "lspet", "mpii"], data_dir, skip_missing=True)
    assert people.joints.shape == (2205, 14, 2)
    assert np.isfinite(people.joints[2000:2200]).all((1, 2)).sum() == 72
    with pytest.raises(PoseDataError, match="same joints"):
        load(["lsp", "coco"], data_dir)

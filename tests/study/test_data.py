import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dwindle.study.data.folders import decode
from dwindle.study.data.selection import Data, Selection, load
from dwindle.study.data.source import Split
from dwindle.study.settings import settle
from dwindle.study.training.batches import Batches


def loaded(data, **settings):
    return load(Selection.of(settle({"data": str(data), "image_size": 8} | settings)))


def save(path, colour=(9, 9, 9)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), colour).save(path, "PNG")


def test_splits_are_disjoint_balanced_and_complete(pictures):
    data = loaded(pictures, validation=0.25)
    splits = data.train, data.validation, data.test
    assert [np.bincount(split.labels).tolist() for split in splits] == [[12] * 3, [4] * 3, [4] * 3]
    found = {(image.tobytes(), data.classes[label]) for split in splits for image, label in zip(*split, strict=True)}
    assert found == {(decode(path, 8).tobytes(), path.parent.name) for path in pictures.glob("*/*")}


def test_a_smaller_training_set_is_balanced_and_has_the_same_held_out_images(pictures):
    whole, cut = loaded(pictures, validation=0.25), loaded(pictures, validation=0.25, train_size=9)
    assert np.bincount(cut.train.labels).tolist() == [3, 3, 3]
    assert np.array_equal(cut.test.images, whole.test.images)
    assert np.array_equal(cut.validation.images, whole.validation.images)


def test_an_untidy_folder_gives_the_clean_folders_data(pictures, tmp_path, capsys):
    untidy = shutil.copytree(pictures, tmp_path / "My Pictures")
    (untidy / "red").rename(untidy / "RED")
    (untidy / "green/00.png").rename(untidy / "green/00.PNG")
    (untidy / "green/01.png").rename(untidy / "green/01.jpg")  # A PNG, whatever its name says.
    (untidy / "blue/more").mkdir()
    (untidy / "blue/19.png").rename(untidy / "blue/more/19.png")
    (untidy / "blue/more/loop").symlink_to(untidy / "blue")
    for stray in "README.txt", "blue/Thumbs.db", "blue/._00.png", ".git/config", "__MACOSX/blue/._01.png":
        (untidy / stray).parent.mkdir(parents=True, exist_ok=True)
        (untidy / stray).write_text("not an image")
    assert loaded(untidy).fingerprint == loaded(pictures).fingerprint
    assert "Left out 2 " in capsys.readouterr().err
    save(untidy / "blue/00.png")
    assert loaded(untidy).fingerprint != loaded(pictures).fingerprint


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("L", (5, 90), 100), "a.jpg", [100] * 3),
        (Image.new("1", (20, 20), 1), "a.bmp", [255] * 3),
        (Image.new("I;16", (20, 9), 100 * 257), "a.png", [100] * 3),
        (Image.new("F", (20, 9), 0.4), "a.tif", [102] * 3),
        (Image.new("RGBA", (300, 200), (0, 0, 0, 0)), "a.png", [255] * 3),
        (Image.new("LA", (3, 3), (40, 255)), "a.png", [40] * 3),
        (Image.new("CMYK", (64, 64), (0, 255, 255, 0)), "a.jpeg", [255, 0, 0]),
        (Image.new("RGB", (9, 9), (0, 0, 255)).convert("P"), "a.gif", [0, 0, 255]),
        (Image.new("RGB", (640, 480), (10, 120, 200)), "a.webp", [10, 120, 200]),
    ],
)
def test_every_mode_and_size_keeps_its_colour(image, name, colour):
    image.save(name)
    np.testing.assert_allclose(decode(Path(name), 8), np.broadcast_to(colour, (8, 8, 3)), atol=3)


def test_a_photograph_is_turned_upright():
    upright = np.random.default_rng(0).integers(255, size=(8, 8, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save("a.png", exif=exif)
    assert np.array_equal(decode(Path("a.png"), 8), upright)


@pytest.mark.parametrize(("others", "sizes"), [(["Test"], [0, 2]), (["val"], [0, 2]), (["valid", "test"], [2, 2])])
def test_given_splits_are_used(others, sizes):
    for name in "Train/Cat/1", "Train/Cat/2", "Train/dog/1", *(f"{s}/{c}/1" for s in others for c in ("cat", "Dog")):
        save(f"set/{name}.png", (9, 9, 9) if "at/" in name else (99, 9, 9))
    data = loaded("set")
    assert [len(split.labels) for split in (data.train, data.validation, data.test)] == [3, *sizes]
    assert np.array_equal(data.test.images[:, 0, 0, 0] == 99, data.test.labels == data.classes.index("dog"))


def test_a_class_may_be_called_train():
    for name in "train", "bus":
        for index in range(3):
            save(f"set/{name}/{index}.png")
    assert loaded("set").classes == ("bus", "train")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "no data at set"),
        (["1.png", "2.png"], "set has 0 class folders"),
        (["a/1.png", "a/2.png"], "set has 1 class folder"),
        (["a/1.png", "b/1.png"], "too few images"),
        (["a/1.png", "b/1.png", "c/notes.txt"], "set/c is a class folder with no images"),
        (["a/1.png", "a/2.png", "b/1.png", "b/broken.jpg"], "set/b/broken.jpg cannot be read"),
        (["a/1.png", "b/1.HEIC"], "set/b/1.HEIC is in a format"),
        (["train/a/1.png", "train/b/1.png", "test/c/1.png"], "set/test/c is a class with no training images"),
        (["train/a/1.png", "train/b/1.png", "test/1.png"], "test folder of set has no class folders"),
        (["trian/a/1.png", "test/a/1.png"], "set/test looks like a split"),
        (["train/a/1.png", "val/a/1.png", "valid/a/1.png"], "both the validation split"),
    ],
)
def test_a_mistake_in_a_folder_is_named_before_anything_is_written(refusal, files, message):
    for name in files:
        save(f"set/{name}")
        if not name.endswith(".png"):
            Path("set", name).write_text("%!PS-Adobe-3.0 EPSF-3.0")
    assert message in refusal("train", "--data", "set")
    assert not Path("runs").exists()


@given(size=st.integers(8, 33), count=st.integers(2, 40), batch_size=st.integers(1, 50), flip=st.booleans())
def test_an_epoch_is_every_image_once_normalized_padded_cropped_and_flipped(size, count, batch_size, flip):
    images = np.random.default_rng(size).integers(256, size=(count, size, size, 3), dtype=np.uint8)
    split, mean, std = Split(images, np.arange(count)), (120.0, 110.0, 100.0), (60.0, 50.0, 70.0)
    batches = Batches(Data("", (), split, split, split, mean, std, 1, ""), torch.device("cpu"))
    plans = batches.epoch(settle({"batch_size": batch_size, "augment": "crop-flip" if flip else "crop"}), 3)
    assert sorted(torch.cat(plans)[:, 0].tolist()) == list(range(count))
    assert max(map(len, plans)) <= min(batch_size, min(map(len, plans)) + 1)
    batch, labels = batches.training(plans[0], augment=True)
    for image, label, (index, top, left, flipped) in zip(batch, labels, plans[0].tolist(), strict=True):
        padded = np.pad((images[index] - mean) / std, [(size // 8,) * 2] * 2 + [(0, 0)])
        expected = padded[top : top + size, left : left + size][:, :: -1 if flipped else 1]
        np.testing.assert_allclose(image.permute(1, 2, 0), expected, atol=1e-5)
        assert label == index
        assert flip or not flipped


def test_crops_reach_four_pixels_each_way_and_change_with_the_epoch():
    split = Split(np.zeros((500, 32, 32, 3), np.uint8), np.zeros(500, int))
    batches = Batches(Data("", (), split, split, split, (0.0,) * 3, (1.0,) * 3, 1, ""), torch.device("cpu"))
    first, second = (torch.cat(batches.epoch(settle({"augment": "crop-flip"}), epoch)) for epoch in (0, 1))
    assert [column.unique().tolist() for column in first.T[1:]] == [list(range(9)), list(range(9)), [0, 1]]
    assert not torch.equal(first, second)

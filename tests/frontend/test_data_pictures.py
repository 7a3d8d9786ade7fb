import numpy as np
import pytest
from PIL import Image

from cimc.data.dataset import load_data
from cimc.errors import CimcError
from cimc.inputs.preprocessing import Preprocessing, Resize
from cimc.inputs.specs import InputSpec

RAW = Preprocessing().with_normalize("none")
SPECS = [InputSpec(name="x", shape=(1, 3, 4, 4))]


def draw(path, colour=0, mode="L", size=(4, 4)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path, "PNG")


def labels(root, folders, classes=()):
    for folder in folders:
        draw(root / folder / "a.png")
    return load_data([root], SPECS, RAW.model_copy(update={"classes": classes})).labels.tolist()


def test_a_folder_as_people_have_it(tmp_path):
    draw(tmp_path / "dog/более старые/1.PNG", (1, 2, 3, 255), "RGBA", (9, 6))
    draw(tmp_path / "cat/my cat.png", 7)
    draw(tmp_path / ".ipynb_checkpoints/copy.png")
    for stray in ("README.txt", "cat/Thumbs.db", "cat/._my cat.png"):
        (tmp_path / stray).write_text("stray")
    (x,), y = load_data([tmp_path], SPECS, RAW).batch(np.arange(2))
    assert (x[:, :, 0, 0].tolist(), y.tolist()) == ([[7, 7, 7], [1, 2, 3]], [0, 1])


@pytest.mark.parametrize("file", ["a.png", "images/a.png"])
def test_a_folder_without_classes_gives_its_shape_and_no_labels(file, tmp_path):
    draw(tmp_path / file, size=(7, 5))
    data = load_data([tmp_path], None, RAW)
    assert (data.specs[0].shape, data.labels) == ((1, 1, 5, 7), None)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    Image.fromarray(np.arange(16, dtype=np.uint8).reshape(4, 4)).save(tmp_path / "a.png", exif=exif)
    assert load_data([tmp_path], SPECS, RAW).inputs["x"][0, 0, 0].tolist() == [15, 14, 13, 12]


def test_the_models_own_resize_crops_the_centre(tmp_path):
    pixels = np.arange(96, dtype=np.uint8).reshape(8, 12)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    data = load_data([tmp_path], SPECS, RAW.model_copy(update={"resize": Resize(size=8, crop=(4, 4))}))
    np.testing.assert_array_equal(data.inputs["x"][0, 0], pixels[2:6, 4:8])


def test_class_numbers(tmp_path):
    assert labels(tmp_path / "numbers", ["3", "7"]) == [3, 7]
    assert labels(tmp_path / "names", ["Cat", "dog"], ("dog", "bird", "cat")) == [2, 0]
    draw(tmp_path / "one/b/a.png")
    draw(tmp_path / "two/a/a.png")
    assert load_data([tmp_path / "one", tmp_path / "two"], SPECS, RAW).labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("folders", "classes", "message"),
    [
        ([str(number) for number in range(11)], (), "10 may be class 10, or 2"),
        (["1", "2"], (), "1 may be class 1, or 0"),
        (["train", "val"], (), "splits"),
        (["cats", "dog"], ("dog", "cat"), "did you mean cat"),
        (["cat", "."], (), "has no class"),
        ([], (), "holds no pictures"),
    ],
)
def test_doubtful_classes(folders, classes, message, tmp_path):
    with pytest.raises(CimcError, match=message):
        labels(tmp_path, folders, classes)


def test_bad_pictures(tmp_path):
    draw(tmp_path / "a.png")
    with pytest.raises(CimcError, match="the model takes ids"):
        load_data([tmp_path], [InputSpec(name="ids", shape=(1, 5, 4))], RAW)
    draw(tmp_path / "b.png", 999, "I;16", (5, 5))
    with pytest.raises(CimcError, match="differ in size"):
        load_data([tmp_path], None, RAW)
    with pytest.raises(CimcError, match="more than 8 bits"):
        load_data([tmp_path], SPECS, RAW)
    (tmp_path / "b.png").write_text("not a picture")
    with pytest.raises(CimcError, match=r"cannot read the picture .*b\.png"):
        load_data([tmp_path], SPECS, RAW)


def test_a_table_beside_the_pictures_gives_their_classes(tmp_path):
    (tmp_path / "images").mkdir()
    for name, shade in (("a", 10), ("b", 20)):
        Image.new("L", (4, 4), shade).save(tmp_path / "images" / f"{name}.png")
    preprocessing = Preprocessing(classes=("cat", "dog", "owl")).with_normalize("none")
    (tmp_path / "Labels.CSV").write_text("file;label\r\nimages\\b.png;Owl\r\nimages/a.png;1\r\n", encoding="utf-8-sig")
    (x,), y = load_data([tmp_path], None, preprocessing).batch(np.arange(2))
    assert (x[:, 0, 0, 0].tolist(), y.tolist()) == ([20, 10], [2, 1])
    (tmp_path / "Labels.CSV").write_text("file,label\n../a.png,1\n")
    with pytest.raises(CimcError, match=r"line 2: \.\./a\.png is not a file in"):
        load_data([tmp_path], None, preprocessing)


def test_a_labels_table_from_a_spreadsheet(tmp_path):
    for name in "ab":
        draw(tmp_path / f"{name}.png")
    (tmp_path / "labels.csv").write_text("file,label\na.png,2.0\nb.png,1\nTotal,3\n")
    assert load_data([tmp_path], SPECS, RAW).labels.tolist() == [2, 1]

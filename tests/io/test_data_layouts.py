"""Splits are told from classes, and a list's columns are found or asked for."""

import pytest

import data_files as files
from conformance._core.errors import CannotJudge
from conformance._io.data import open_data
from data_files import LABELS, PIXELS, encoded, put, read_all

PICTURE = encoded(PIXELS["eval"][0])


def tree(root, *folders):
    for folder in folders:
        put(root / folder / "x.png", PICTURE)
    return root


def classes(path):
    with open_data(path, 1000) as catalogue:
        return catalogue.describe_classes()


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("training_set", "test_set"),
        ("Training Data", "Validation Data"),
        ("trainset", "valset"),
        ("TrainImages", "TestImages"),
        ("train2017", "val2017"),
        ("train", "dev"),
        ("cars-train", "cars-test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("训练集", "测试集"),
    ],
)
def test_splits_under_other_names(tmp_path, train, held_out):
    tree(tmp_path, f"{train}/cat", f"{train}/dog", f"{held_out}/dog", "single_prediction")
    assert read_all(tmp_path)[1] == {"train": [0, 1], "eval": [1]}
    assert classes(tmp_path) == "2 classes: 0 = cat, 1 = dog"


@pytest.mark.parametrize(
    "folders",
    [
        ("val/cat", "val/dog", "test/cat", "test/dog"),
        ("train1/cat", "train1/dog", "train2/cat", "train2/dog"),
        ("learning/cat", "learning/dog", "test_set/cat", "test_set/dog"),
        ("train_images", "test_images"),
        ("train_pictures", "test_pictures"),
    ],
)
def test_splits_never_pass_for_classes(tmp_path, folders):
    with pytest.raises(CannotJudge, match="look like splits"):
        read_all(tree(tmp_path, *folders))


def test_classes_may_sound_like_splits(tmp_path):
    tree(tmp_path, "bullet_train/images", "test_tube/images", "valley/images")
    assert classes(tmp_path) == "3 classes: 0 = bullet_train, 1 = test_tube, 2 = valley"
    assert read_all(tmp_path)[2] == []


def test_classes_with_the_same_folders_are_remarked_on(tmp_path):
    [note] = read_all(tree(tmp_path, "a/in", "a/out", "b/in", "b/out"))[2]
    assert note.startswith("a and b are taken for classes, although both hold in, out")


def test_images_without_labels_are_no_validation_set(tmp_path):
    tree(tmp_path, "train/cat", "train/dog", "test1")
    assert read_all(tmp_path)[1] == {"train": [0, 1], "eval": []}


def test_every_format_tells_its_classes(tmp_path):
    assert classes(files.cifar_binary(tmp_path / "a")) == "3 classes: 0 to 2"
    assert classes(put(tree(tmp_path, "b") / "all.txt", "b/x.png 7")) == "1 class: 7"
    assert classes(tree(tmp_path / "c", "a\nb", "\x1b[2J")) == r"2 classes: 0 = \x1b[2J, 1 = a\nb"


def listed(heading, row, split="train"):
    folder = files.FOLDERS[split]
    lines = (
        row.format(path=f"{folder}/{x} 类/图 {number}.JPEG", label=x, number=number)
        for number, x in enumerate(LABELS[split])
    )
    return "\n".join([heading, *lines])


@pytest.mark.parametrize(
    ("heading", "row"),
    [
        ("", "{label},{path}"),
        ("", "{label} {path}"),
        ("label,path", "{label},{path}"),
        ("Class ID;File name", '{label};"{path}";'),
        ("", "{path},{label},a cat"),
        ("", "{path} {label} a small cat"),
        ("", "{path}\t{label}\t1.0"),
        ("", "{path} {label} 640"),
        ("", "{path},{label},{number}"),
        ("", "{number},{path},{label}"),
        ("", "{number}\t{label}.000000\t{path}"),
        (",path,label", "{number},{path},{label}"),
        ("path,width,height,target", "{path},32,32,{label}"),
        ("path,class_name,class_id", '{path},"cat, small",{label}'),
        ("path | coarse_label | label", "{path} | 5 | {label}"),
    ],
)
def test_a_list_with_other_columns(tmp_path, heading, row):
    files.class_folders(tmp_path)
    for split, name in files.FOLDERS.items():
        put(tmp_path / f"{name}.csv", listed(heading, row, split))
    assert read_all(tmp_path / "train.csv")[1] == LABELS


def test_a_column_of_splits_is_followed(tmp_path):
    parts = [("train", "train"), ("eval", "test"), ("eval", "val")]
    text = "".join(listed("", f"{{path}},{{label}},{x}", split) for split, x in parts)
    _, labels, [note] = read_all(put(files.class_folders(tmp_path) / "all.csv", text))
    assert labels == LABELS
    assert "passed over 3 lines" in note


@pytest.mark.parametrize(
    ("heading", "row", "message"),
    [
        ("", "{path},32,32,{label}", "columns 2 and 3 and 4 could each be the label"),
        ("", "{label},{path},640", "columns 1 and 3 could each be the label"),
        ("", "{path},{number},{label}", "columns 2 and 3 could each be the label"),
        ("", "{number},{path},cat", "line 2: .* not a path and a whole number"),
        ("id,path,label", "7,{path},cat", "line 2: .* not a path and a whole number"),
        ("label,path", "#N/A,{path}", "line 2: .* not a path and a whole number"),
        ("", "#REF!,{path}", "line 2: .* not a path and a whole number"),
        ("label,path", "{label},gone.jpg", "line 2: there is no file 'gone.jpg'"),
    ],
)
def test_a_list_is_not_guessed_at(tmp_path, heading, row, message):
    path = put(files.class_folders(tmp_path) / "all.csv", listed(heading, row))
    with pytest.raises(CannotJudge, match=message):
        read_all(path)


def test_a_list_of_images_that_are_named_by_their_row_numbers(tmp_path):
    image = next(files.class_folders(tmp_path / "all").rglob("*.JPEG")).read_bytes()
    for name in "123":
        put(tmp_path / name, image)
    labels = read_all(put(tmp_path / "list.csv", "1,0,train\n2,1,train\n3,0,train\n"))[1]
    assert list(labels["train"]) == [0, 1, 0]

"""Every data format, as people really have it, gives the images and labels that went in."""

import pickle
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

import data_files as files
from conformance._io.data.catalogue import Sample
from conformance._io.data.decoding import decode
from data_files import LABELS, PIXELS, WRITERS, encoded, put, read_all
from support import in_framework


def assert_whole(path, grey=False):
    pixels, labels, notes = read_all(path)
    assert labels == LABELS
    for split, expected in PIXELS.items():
        assert np.array_equal(pixels[split], expected[..., [0, 0, 0]] if grey else expected)
    return notes


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("form", ["folder", "wrapped", "gztar", "zip"])
def test_each_format_is_recognised(tmp_path, write, form):
    path = root = write(tmp_path / "下载 files" / "set")
    for folder in [root.parent, root, *(x for x in root.rglob("*") if x.is_dir())]:
        put(folder / ".DS_Store", b"\0\0\0\1Bud1")
        put(folder / "._图 0.JPEG", b"\0\5\x16\7")
    if form == "wrapped":
        path = root.parent
    elif form != "folder":
        path = tmp_path / "download"
        shutil.make_archive(path / "set", form, root.parent)
    assert assert_whole(path, grey=write is files.idx) == []


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_cifar_pickles_of_any_protocol(tmp_path, protocol):
    assert_whole(files.cifar_python(tmp_path, protocol))


def test_cifar_as_python_2_pickled_it(tmp_path):
    pixels = PIXELS["eval"].transpose(0, 3, 1, 2).tobytes()
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x03M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T\x00\x24\x00\x00%btb"
    )
    batch = b"\x80\x02}(U\x04data%bU\x06labels](K\x00K\x02K\x02eu." % (array % pixels)
    assert pickle.loads(batch, encoding="latin1")["data"].shape == (3, 3072)
    put(files.cifar_python(tmp_path) / "cifar-10-batches-py" / "test_batch", batch)
    assert_whole(tmp_path)


def test_flowers_with_its_images_still_packed(tmp_path):
    files.flowers(tmp_path)
    shutil.move(
        shutil.make_archive(tmp_path / "x", "gztar", tmp_path, "jpg"), tmp_path / "102flowers.tgz"
    )
    shutil.rmtree(tmp_path / "jpg")
    assert_whole(tmp_path)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: "path;Label\n" + text.replace("JPEG ", "JPEG;"),
        lambda text: "\n# a comment\n" + text.replace("\n", " \n\n").rstrip(),
        lambda text: text.replace("JPEG ", "JPEG\t").replace("/", "\\"),
        lambda text: text.replace("JPEG ", 'JPEG",').replace("my ", '"my '),
    ],
)
def test_a_list_as_people_save_it(tmp_path, save):
    path = files.lists(tmp_path) / "train.txt"
    assert_whole(put(path, save(path.read_text())))


def test_a_list_finds_a_name_whose_accents_are_stored_otherwise(tmp_path):
    put(tmp_path / unicodedata.normalize("NFD", "café.png"), encoded(PIXELS["eval"][0]))
    assert read_all(put(tmp_path / "all.txt", "café.png 7"))[1] == {"train": [7], "eval": []}


def test_whatever_is_passed_over_is_said(tmp_path):
    root = files.class_folders(tmp_path)
    put(root / "train" / "0 类" / "notes.txt", "not an image")
    (root / "train" / "3 empty").mkdir()
    (root / "train" / "2 类" / "图 9.JPEG").rename(root / "train" / "2 类" / "图 9")
    (root / "train" / "2 类" / "loop").symlink_to(root / "train" / "2 类")
    empty, other = assert_whole(root)
    assert "3 empty has no images" in empty
    assert "1 files that are no images" in other
    assert "notes.txt" in other


GREY, ORANGE = (90, 90, 90), (250, 120, 10)


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("L", (8, 8), 90), "JPEG", GREY),
        (Image.new("LA", (8, 8), (90, 255)), "PNG", GREY),
        (Image.fromarray(np.full((8, 8), 90 * 257, np.uint16)), "PNG", GREY),
        (Image.new("RGB", (8, 8), ORANGE).convert("CMYK"), "JPEG", ORANGE),
        (Image.new("RGBA", (8, 8), (*ORANGE, 128)), "PNG", ORANGE),
        (Image.new("RGB", (8, 8), ORANGE).quantize(), "GIF", ORANGE),
    ],
)
def test_ordinary_images_keep_their_colour(image, kind, colour):
    found = np.asarray(decode(Sample("x", 0, encoded(image, kind), None)))
    assert found.shape == (8, 8, 3)
    assert np.abs(found - np.array(colour)).max() <= 2


def test_a_photograph_is_turned_upright():
    pixels, exif = PIXELS["eval"][0][:20], Image.Exif()
    exif[0x0112] = 6
    found = decode(Sample("x", 0, encoded(pixels, exif=exif), None))
    assert np.array_equal(found, np.rot90(pixels, -1))


TORCHVISION = """
import numpy as np, torchvision
from torchvision.datasets import cifar
cifar.check_integrity = lambda *_: True  # It knows only the original files' checksums.
sets = [torchvision.datasets.CIFAR10(sys.argv[1], train=x) for x in (True, False)]
np.savez(sys.argv[2], *(x.data for x in sets))
print([x.targets for x in sets])
"""


@pytest.mark.slow
def test_torchvision_reads_the_same_from_the_cifar_files(tmp_path):
    root = files.cifar_python(tmp_path / "data")
    labels = in_framework("torch", TORCHVISION, root, tmp_path / "seen.npz")
    assert labels == str(list(LABELS.values()))
    assert all(map(np.array_equal, np.load(tmp_path / "seen.npz").values(), PIXELS.values()))


ONEFLOW = """
import numpy as np
from conformance_oneflow._libraries import flow
nn, images, labels = flow.nn, [], []
for split, count, parts, digits in (("train", 10, 2, 5), ("val", 3, 1, -1)):
    folder = f"{sys.argv[1]}/{split}"
    records = nn.OFRecordReader(folder, count, parts, part_name_suffix_length=digits)()
    labels.append(nn.OFRecordRawDecoder("class/label", (), flow.int64)(records).numpy().tolist())
    images.append(nn.OFRecordImageDecoder("encoded", color_space="RGB")(records).numpy())
np.savez(sys.argv[2], *images)
print(labels)
"""


def test_oneflow_reads_the_same_from_the_ofrecord_parts(tmp_path):
    root = files.ofrecord(tmp_path / "data", "JPEG")
    pixels, labels, _ = read_all(root)
    assert in_framework("oneflow", ONEFLOW, root, tmp_path / "seen.npz") == str([*labels.values()])
    for theirs, ours in zip(np.load(tmp_path / "seen.npz").values(), pixels.values(), strict=True):
        # Two JPEG decoders may round differently. Two of these images are about 60 apart.
        assert np.abs(theirs.astype(int) - ours).mean() < 2

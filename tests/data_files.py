"""Writers of small data sets in every format."""

import gzip
import io
import pickle
import struct

import numpy as np
from PIL import Image

from conformance._io.data import open_data
from conformance._io.data.decoding import decode

RANDOM = np.random.RandomState(0)
PIXELS = {
    "train": RANDOM.randint(0, 256, (10, 32, 32, 3), np.uint8),
    "eval": RANDOM.randint(0, 256, (3, 32, 32, 3), np.uint8),
}
LABELS = {"train": [0, 0, 0, 1, 1, 1, 1, 2, 2, 2], "eval": [0, 2, 2]}
FOLDERS = {"train": "train", "eval": "val"}


def samples(split):
    return list(zip(PIXELS[split], LABELS[split], strict=True))


def encoded(pixels, kind="PNG", **options):
    buffer = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_all(path, classes=1000):
    """Each split's pixels and labels, and the notes."""
    with open_data(path, classes) as catalogue:
        found = {
            split: [catalogue.sample(split, x) for x in range(catalogue.counts[split])]
            for split in PIXELS
        }
        pixels = {k: [np.asarray(decode(x)) for x in own] for k, own in found.items()}
        return pixels, {k: [x.label for x in own] for k, own in found.items()}, catalogue.notes


def class_folders(root):
    for split, folder in FOLDERS.items():
        for number, (pixels, label) in enumerate(samples(split)):
            put(root / folder / f"{label} 类" / f"图 {number}.JPEG", encoded(pixels))
    return root


def lists(root):
    class_folders(root / "my images")
    for split, folder in FOLDERS.items():
        rows = enumerate(LABELS[split])
        lines = (f"my images/{folder}/{x} 类/图 {number}.JPEG {x}\n" for number, x in rows)
        put(root / f"{folder}.txt", "".join(lines))
    return root


def _cifar_files():
    train = samples("train")
    yield from ((f"data_batch_{x + 1}", train[2 * x : 2 * x + 2]) for x in range(5))
    yield "test_batch", samples("eval")


def cifar_python(root, protocol=2):
    for name, own in _cifar_files():
        data = np.array([pixels.transpose(2, 0, 1).ravel() for pixels, _ in own])
        batch = {"data": data, "labels": [label for _, label in own]}
        put(root / "cifar-10-batches-py" / name, pickle.dumps(batch, protocol))
    meta = {"label_names": list("abcdefghij")}
    put(root / "cifar-10-batches-py" / "batches.meta", pickle.dumps(meta))
    return root


def cifar_binary(root):
    for name, own in _cifar_files():
        records = (bytes([label]) + pixels.transpose(2, 0, 1).tobytes() for pixels, label in own)
        put(root / "cifar-10-batches-bin" / f"{name}.bin", b"".join(records))
    return root


def idx_bytes(array):
    array = np.asarray(array, np.uint8)
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def idx(root):
    """The red channel only. The training files are gzipped."""
    for split, name, pack, suffix in (
        ("train", "train", gzip.compress, ".gz"),
        ("eval", "t10k", bytes, ""),
    ):
        put(root / f"{name}-images-idx3-ubyte{suffix}", pack(idx_bytes(PIXELS[split][..., 0])))
        put(root / f"{name}-labels-idx1-ubyte{suffix}", pack(idx_bytes(LABELS[split])))
    return root


def _varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def record(image, label, packed=True, key="class/label"):
    labels = _field(1, _varint(label)) if packed else b"\x08" + _varint(label)
    features = {key: _field(4 if packed else 5, labels), "encoded": _field(1, _field(1, image))}
    body = b"".join(_field(1, _field(1, k.encode()) + _field(2, x)) for k, x in features.items())
    return struct.pack("<q", len(body)) + body


def ofrecord(root, kind="PNG"):
    train = [record(encoded(pixels, kind), label) for pixels, label in samples("train")]
    put(root / "train" / "part-00000", b"".join(train[:4]))
    put(root / "train" / "part-00001", b"".join(train[4:]))
    held_out = (record(encoded(x, kind), label, packed=False) for x, label in samples("eval"))
    put(root / "val" / "part-0", b"".join(held_out))
    return root


def flowers(root, labels=None):
    from scipy.io import savemat

    everything = samples("eval") + samples("train") + samples("eval")[:1]
    for number, (pixels, _) in enumerate(everything, start=1):
        put(root / "jpg" / f"image_{number:05}.jpg", encoded(pixels))
    labels = np.array([labels or [label + 1 for _, label in everything]], np.uint8)
    savemat(root / "imagelabels.mat", {"labels": labels}, do_compression=True)
    splits = {"trnid": np.arange(4.0, 14), "valid": np.uint16([1, 2, 3]), "tstid": np.uint8([14])}
    savemat(root / "setid.mat", splits)
    return root


WRITERS = (class_folders, lists, cifar_python, cifar_binary, idx, ofrecord, flowers)

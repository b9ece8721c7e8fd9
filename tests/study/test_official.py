"""The official formats, on small archives made here."""

import functools
import hashlib
import http.server
import io
import os
import pickle
import struct
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from dwindle.study.data import official
from dwindle.study.data.selection import Selection, load
from dwindle.study.network import ConvNet
from dwindle.study.settings import settle

IMAGES = np.random.default_rng(0).integers(256, size=(110, 32, 32, 3), dtype=np.uint8)
ROWS = IMAGES.transpose(0, 3, 1, 2).reshape(110, 3072)  # All the red, then the green, then the blue.
LABELS = np.arange(110) % 10


def binary(rows, labels):
    return np.column_stack([labels.astype(np.uint8), rows]).tobytes()


def pickled(rows, labels, protocol=3):
    return pickle.dumps({"data": rows, "labels": labels.tolist(), "mean": rows.mean(0)}, protocol)


def python2(rows, labels):
    """As cPickle wrote them: every string is bytes, and NumPy has its old module names."""

    def text(content):
        return b"T" + struct.pack("<i", len(content)) + content

    dtype = (
        b"cnumpy\ndtype\n"
        + text(b"u1")
        + b"K\0K\1\x87R(K\3"
        + text(b"|")
        + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
    )
    empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + text(b"b") + b"\x87R"
    array = empty + b"(K\1K" + bytes([len(rows)]) + b"M\0\x0c\x86" + dtype + b"\x89" + text(rows.tobytes()) + b"tb"
    numbers = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    return b"\x80\2}(" + text(b"data") + array + text(b"labels") + numbers + b"u."


def npz(rows, labels):
    file = io.BytesIO()
    np.savez(file, data=rows, labels=labels)
    return file.getvalue()


def batches(names, encode, suffix="", first_label=0):
    parts = zip(names, np.split(ROWS, 11), np.split(LABELS + first_label, 11), strict=False)
    return {name + suffix: encode(rows, labels) for name, rows, labels in parts}


def cifar(encode=binary):
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    return batches(names, encode, ".bin" if encode is binary else "")


def tar(path, files):
    Path(path).parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, content in (files | {"readme.html": b"hello"}).items():
            member = tarfile.TarInfo(f"cifar-10-batches/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def imagenet(folder, encode=pickled, first_label=1):
    names = [*(f"train_data_batch_{number}" for number in range(1, 11)), "val_data"]
    Path(folder).mkdir(parents=True)
    for name, content in batches(names, encode, ".npz" if encode is npz else "", first_label).items():
        with zipfile.ZipFile(Path(folder, f"Imagenet32_{name.partition('_')[0]}.zip"), "a") as bundle:
            bundle.writestr(f"Imagenet32/{name}", content)
    return folder


def assert_holds(name, train):
    data = load(Selection.of(settle({"data": str(name)})))
    for split, part in (data.train, slice(train)), (data.test, slice(train, train + 10)):
        found = sorted(zip(map(np.ndarray.tobytes, split.images), split.labels, strict=True))
        assert found == sorted(zip(map(np.ndarray.tobytes, IMAGES[part]), LABELS[part], strict=True))
    return data


@pytest.mark.parametrize("encode", [binary, python2, *(functools.partial(pickled, protocol=p) for p in (2, 4, 5))])
def test_cifar_packed_and_unpacked(encode):
    data = assert_holds(tar("cifar-10.tar.gz", cifar(encode)), train=50)
    assert (data.mean, data.std, data.top) == ((125.3, 123.0, 113.9), (63.0, 62.1, 66.7), 1)
    with tarfile.open("cifar-10.tar.gz") as archive:
        archive.extractall("root", filter="data")
    assert_holds("root", train=50)


@pytest.mark.parametrize("encode", [pickled, npz])
def test_imagenet_counts_labels_from_one(encode):
    imagenet("home/imagenet32", encode)
    data = assert_holds("imagenet32", train=100)
    assert (len(data.classes), data.mean, data.std) == (1000, (122.7, 116.65, 104.0), (255, 255, 255))


def test_imagenet_error_is_top_5(ask):
    tiny = ["--network=convnet", "--width=2", "--epochs=12", "--eval-every=12", "--lr=0.1", "--precision=float32"]
    answer = ask("train", "--data", imagenet("set"), *tiny)
    model = ConvNet(2, 1000).eval()
    model.load_state_dict(torch.load(answer["weights"]))
    scores = model(torch.tensor((IMAGES[100:] - (122.7, 116.65, 104.0)) / 255).float().permute(0, 3, 1, 2))
    better = (scores > scores[range(10), LABELS[100:], None]).sum(1)
    assert answer["test_error"] == (better >= 5).sum().item() / 10 < (better >= 1).sum().item() / 10


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({"data": Hostile()}), "asks to run"),
        (pickle.dumps({"data": np.array([None])}), "not of numbers"),
        (pickled(ROWS[:3], LABELS[:4]), "one 32×32 colour image for each label"),
        (pickled(ROWS[:3], LABELS[:3] + 8), "labels are not CIFAR-10's"),
        (pickled(ROWS[:3], LABELS[:3])[:500], "cannot be read"),
    ],
    ids=["code", "objects", "shape", "labels", "cut"],
)
def test_a_bad_pickle_is_named_and_runs_nothing(refusal, content, message):
    error = refusal("train", "--data", tar("set.tar.gz", cifar(pickled) | {"data_batch_2": content}))
    assert message in error
    assert "data_batch_2 in set.tar.gz" in error
    assert not Path("ran").exists()


def test_other_mistakes_in_official_files(refusal):
    assert "image-net.org" in refusal("train", "--data=imagenet32")
    assert "counted from 1" in refusal("train", "--data", imagenet("zero", first_label=0))
    Path(imagenet("half"), "Imagenet32_val.zip").unlink()
    assert "lacks these files of ImageNet32x32: val_data" in refusal("train", "--data=half")
    assert "unpack other images" in refusal("train", "--data", tar("other.tar.gz", {}))


@pytest.fixture
def served(monkeypatch):
    """A small archive in place of the official one, served on loopback. Yields the requests."""
    archive, requests = Path(tar("site/cifar-10-binary.tar.gz", cifar())), []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory="site")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(official, "CIFAR_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setitem(official.CIFAR_MD5, archive.name, hashlib.md5(archive.read_bytes()).hexdigest())
        yield requests
        server.shutdown()


def test_cifar_is_downloaded_once_and_checked_each_time(served, refusal):
    assert_holds("cifar10", train=50)
    assert_holds("cifar10", train=50)
    assert served == ["/cifar-10-binary.tar.gz"]
    Path("home/cifar-10-binary.tar.gz").write_bytes(b"damaged")
    assert "delete it" in refusal("train", "--data=cifar10")


def test_a_failed_download_leaves_nothing(served, refusal):
    archive = Path("site/cifar-10-binary.tar.gz")
    archive.write_bytes(archive.read_bytes()[:-1])
    assert "official MD5" in refusal("train", "--data=cifar10")
    archive.unlink()
    assert "404" in refusal("train", "--data=cifar10")
    assert not list(Path("home").glob("cifar*"))


@pytest.mark.parametrize("ranges", [True, False], ids=["a server that resumes", "one that does not"])
def test_an_interrupted_download_goes_on(served, refusal, monkeypatch, ranges):
    content, starts = Path("site/cifar-10-binary.tar.gz").read_bytes(), []

    def answer(handler):
        start = int(handler.headers.get("Range", "bytes=0-")[6:-1]) if ranges else 0
        starts.append(start)
        handler.send_response(206 if start else 200)
        handler.send_header("Content-Length", len(content) - start)
        handler.end_headers()
        handler.wfile.write(content[start : 1000 * len(starts) if len(starts) < 3 else None])

    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "do_GET", answer)
    for _ in range(2):
        assert "bytes to go): try again" in refusal("train", "--data=cifar10")
    assert_holds("cifar10", train=50)
    assert starts == ([0, 999, 1999] if ranges else [0, 0, 0])
    assert [path.read_bytes() for path in Path("home").glob("cifar*")] == [content]

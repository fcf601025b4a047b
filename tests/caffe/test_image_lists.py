"""Lists of images in the forms that people write, and JPEGs that lack their end."""

import re
from pathlib import Path

import cv2
import numpy as np
import pytest

from ibsync.caffe.formats.netspec import load_net
from ibsync.caffe.net.net import Net
from ibsync.caffe.readers import images
from ibsync.cli.main import main
from ibsync.errors import InputError

SHADES = {"a.png": 10, "b.png": 20, "07.png": 30, "3/c.png": 40, "my cat.png": 50}
NET = """layer { name: "in" type: "ImageData" top: "x" top: "y"
                 image_data_param { source: "list.txt" batch_size: 2 } }"""
# A list, and the shade and the label of each image.
AS_IN_CAFFE = {
    "a.png\nb.png\n": [(10, 0), (20, 0)],
    "07.png\n3/c.png": [(30, 7), (40, 3)],
    "a.png 4\nb.png\n": [(10, 4), (20, 0)],
    "a.png 1.75\nb.png -2.5\n": [(10, 1), (20, -2)],
    "a.png cat\nb.png 2nd\n": [(10, 0), (20, 2)],
    "a.png b.png\nb.png a.png\n": [(10, 0), (20, 0)],
    "a.png 1,0,1\nb.png 2;\n": [(10, 1), (20, 2)],
    "my cat.png +5\r\nb.png 06\r\n": [(50, 5), (20, 6)],
}
BEYOND_CAFFE = {
    "my cat.png\r\nb.png \r\n": [(50, 0), (20, 0)],
    'a.png\t1\n  "my cat.png"   2 \n': [(10, 1), (50, 2)],
    "a.png 1.000e+00\nb.png 1.200e+01\n": [(10, 1), (20, 12)],
}


@pytest.fixture(autouse=True)
def photos(project):
    Path("3").mkdir()
    for name, shade in SHADES.items():
        cv2.imwrite(name, np.full((2, 2, 3), shade, np.uint8))
    Path("net.prototxt").write_text(NET)


def read(text):
    Path("list.txt").write_bytes(text.encode())
    net = Net(load_net("net.prototxt")).build()
    try:
        tops = net.forward().tops
    finally:
        net.close()
    return list(zip(tops["x"][:, 0, 0, 0].tolist(), tops["y"].tolist(), strict=True))


@pytest.mark.parametrize(("text", "expected"), (AS_IN_CAFFE | BEYOND_CAFFE).items())
def test_a_list_gives_its_images_and_labels(text, expected):
    assert read(text) == expected


@pytest.mark.real_caffe
def test_caffe_reads_the_same(real_caffe):
    script = f"""import caffe
for text in {list(AS_IN_CAFFE)}:
    open("list.txt", "wb").write(text.encode())
    tops = caffe.Net("net.prototxt", caffe.TEST).forward()
    print("read", [(int(x[0, 0, 0]), int(y)) for x, y in zip(tops["x"], tops["y"])])"""
    lines = real_caffe("python", "-c", script).splitlines()
    assert [x for x in lines if x[:5] == "read "] == [f"read {x}" for x in AS_IN_CAFFE.values()]


def test_labels_that_are_not_as_written_are_named_once(logged):
    read("a.png 1\nb.png 2.0\n")
    assert not logged.messages
    read("a.png 1\nb.png 2.5\na.png\n")
    (message,) = logged.messages
    assert message.startswith("list.txt:2 has no whole number as its label (2 of 3 lines")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,1\nb.png,2", ':1: .* has "," before its label'),
        ("a.png; 1\nb.png; 2", ':1: .* has ";" before its label'),
        ("a.png 1 0\nb.png 0 1", ":1: .* several labels"),
        ("a.png,1,0\nb.png,0,1", ":1: .* several labels"),
        ("3 a.png\n4 b.png", ":1: .* label before the path"),
        ("a.png 1 cat\nb.png 2 dog", ":1: .* more than a path, a space and a label"),
        ("a.png,cat\nb.png,dog", ":1: .* more than a path, a space and a label"),
        ("a.png 1\nb.png 2\n# old ones\n", ":3: .* comment"),
        ("file label\na.png 1", ":1: .* header"),
        ("a 1\nb 2", ":1: .* Add .png"),
        ("3 1\n", ":1: .* folder"),
        ("absent.png\n", ':1 lists "absent.png", which does not exist'),
        ("my dog.png\n", ':1 lists "my dog.png", which does not exist'),
    ],
)
def test_what_caffe_cannot_read_either_is_explained(text, message):
    with pytest.raises(InputError, match=f"^list.txt{message}"):
        read(text)


def test_a_list_without_labels_is_converted():
    Path("list.txt").write_text("a.png\nb.png\n")
    assert main(["data", "images", "list.txt", "db"]) == 0
    source = 'data_param { source: "db" backend: LMDB'
    Path("net.prototxt").write_text(
        f'layer {{ type: "Data" top: "x" top: "y" {source} batch_size: 2 }} }}'
    )
    assert read("") == [(10, 0), (20, 0)]


def jpeg(side, *options):
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    return cv2.imencode(".jpg", pixels, options)[1].tobytes()


def with_thumbnail(content):
    small = b"JFXX\0\x10" + jpeg(8)
    return content[:2] + b"\xff\xe0" + (len(small) + 2).to_bytes(2, "big") + small + content[2:]


@pytest.mark.parametrize(
    "whole",
    [
        jpeg(40),
        jpeg(40, cv2.IMWRITE_JPEG_PROGRESSIVE, 1),
        jpeg(40, cv2.IMWRITE_JPEG_RST_INTERVAL, 1),
        with_thumbnail(jpeg(40)),
        jpeg(40).replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
        jpeg(40, cv2.IMWRITE_JPEG_RST_INTERVAL, 1).replace(b"\xff\xd1", bytes(20) + b"\xff\xd1"),
        jpeg(40).replace(b"JFIF\0\1", b"JFIF\0\2"),
        jpeg(40).replace(b"\3\x11\0\x3f\0", b"\3\x11\0\0\0"),
    ],
    ids=["baseline", "progressive", "restarts", "thumbnail", "gap", "gap in data", "JFIF 2", "SOS"],
)
def test_a_jpeg_may_lack_its_end_marker_and_no_more(whole):
    expected = images.decode(whole, "color", "x")
    for content in (
        whole[:-1],
        whole[:-2],
        whole[:-2] + bytes(64),
        whole + b"a camera's trailer \xff\xda",
    ):
        np.testing.assert_array_equal(images.decode(content, "color", "x"), expected)
    for lacking in range(4, 150):
        with pytest.raises(InputError, match="x is cut short"):
            images.decode(whole[:-lacking], "color", "x")


@pytest.mark.parametrize("option", [cv2.IMWRITE_JPEG_PROGRESSIVE, cv2.IMWRITE_JPEG_RST_INTERVAL])
def test_a_jpeg_that_is_cut_at_a_marker_ends_early(option):
    whole = jpeg(40, option, 1)
    for marker in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", whole):
        for size in range(marker.start(), marker.end() + 2):
            with pytest.raises(InputError, match="x is cut short"):
                images.decode(whole[:size], "color", "x")

"""`ibsync data images` and `ibsync data mean`."""

import argparse
import os
import subprocess
from pathlib import Path

import cv2
import lmdb
import numpy as np
import pytest

from ibsync.caffe.caffe_pb2 import Datum
from ibsync.caffe.datasets import database
from ibsync.caffe.datasets.database import write_lmdb
from ibsync.caffe.formats import blobproto
from ibsync.cli import data
from ibsync.errors import InputError

NAMES = ["cats/a.png", "cats/deep/b.PNG", "dogs/c d.png", "émus/e.png"]
LABELS = [0, 0, 1, 2]
# Height x width x blue, green, red.
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 8, 3), np.uint8)
LIST = "".join(f"{name} {label}\n" for name, label in zip(NAMES, LABELS, strict=True))

needs_caffe = pytest.mark.skipif("IBSYNC_CAFFE" not in os.environ, reason="IBSYNC_CAFFE is not set")


def ibsync_data(*arguments):
    parser = argparse.ArgumentParser()
    data.add_arguments(parser)
    return data.run(parser.parse_args(arguments))


def caffe_tool(name, *arguments):
    tool = Path(os.environ["IBSYNC_CAFFE"], "bin", name)
    subprocess.run([tool, *arguments], check=True, capture_output=True)


def records(path="out"):
    with lmdb.open(path, readonly=True, lock=False) as opened, opened.begin() as reader:
        return [(key.decode(), Datum.FromString(value)) for key, value in reader.cursor()]


def pixels(datum):
    values = np.frombuffer(datum.data, np.uint8)
    if datum.encoded:
        return np.atleast_3d(cv2.imdecode(values, cv2.IMREAD_UNCHANGED))
    return values.reshape(datum.channels, datum.height, datum.width).transpose(1, 2, 0)


def save(name, image):
    path = Path("photos", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix, image)[1].tobytes())
    return path


def write_lines(name, words):
    Path(name).write_text(words.replace(" ", "\n"), encoding="utf-8")


@pytest.fixture(autouse=True)
def photos(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, image in zip(NAMES, PIXELS, strict=True):
        save(name, image)
    Path("list.txt").write_text(LIST, encoding="utf-8")


def assert_all_in_order():
    found = records()
    assert [key for key, _ in found] == [f"{index:08}_{name}" for index, name in enumerate(NAMES)]
    assert [datum.label for _, datum in found] == LABELS
    np.testing.assert_array_equal([pixels(datum) for _, datum in found], PIXELS)


def test_a_folder_gets_a_label_for_each_subfolder(capsys):
    for clutter in ("cats/._a.png", "dogs/Thumbs.db", ".git/f.png", "__MACOSX/cats/a.png"):
        Path("photos", clutter).parent.mkdir(parents=True, exist_ok=True)
        Path("photos", clutter).touch()
    assert ibsync_data("images", "photos", "out") == 0
    assert_all_in_order()
    assert Path("out/classes.txt").read_text(encoding="utf-8") == "cats\ndogs\némus\n"
    log = capsys.readouterr().err
    assert "not images: 1, such as photos/dogs/Thumbs.db" in log
    assert "use --shuffle" in log


def test_a_test_set_can_take_the_training_sets_labels():
    Path("classes.txt").write_text("e\u0301mus\nbats\ndogs\ncats\n", encoding="utf-8")
    ibsync_data("images", "photos", "out", "--classes", "classes.txt")
    assert [datum.label for _, datum in records()] == [3, 3, 2, 0]


@pytest.mark.parametrize(
    "content",
    [
        LIST.encode(),
        LIST.replace("\n", "\r\n").encode("utf-8-sig"),
        LIST.encode("utf-16"),
        LIST.encode("cp1252"),
        LIST.replace("g ", "g\t").replace("\n", " \n\n").rstrip().encode(),
    ],
)
def test_a_list_as_people_save_it(content):
    Path("photos/list.txt").write_bytes(content)
    ibsync_data("images", "photos/list.txt", "out")
    assert_all_in_order()


@pytest.mark.parametrize("root", ["photos", "photos/"])
def test_a_list_with_a_root(root):
    ibsync_data("images", "list.txt", "out", "--root", root)
    assert_all_in_order()


def test_resize_takes_the_width_first_and_gray_has_one_channel():
    save("cats/a.png", np.full((6, 8, 3), (0, 0, 200), np.uint8))
    ibsync_data("images", "photos", "out", "--resize", "5x3", "--gray")
    np.testing.assert_allclose(pixels(records()[0][1]), np.full((3, 5, 1), 0.299 * 200), atol=1)


def test_shuffle_keeps_images_with_their_labels_and_follows_the_seed():
    for index in range(40):
        save(f"{index:02}/x.png", np.full((6, 8, 3), index, np.uint8))
    orders = []
    for output, seed in (("a", "1"), ("b", "1"), ("c", "2")):
        ibsync_data("images", "photos", output, "--shuffle", "--seed", seed)
        found = [datum for _, datum in records(output) if datum.label < 40]
        assert all(datum.data[0] == datum.label for datum in found)
        orders.append([datum.label for datum in found])
    assert orders[0] == orders[1] != orders[2] != sorted(orders[2]) == list(range(40))


def test_encoded_keeps_a_files_bytes_only_if_they_give_the_right_pixels():
    jpeg = save("f/1.jpg", PIXELS[0])
    save("f/2.png", PIXELS[0, :, :, 0])
    save("f/3.png", np.dstack([PIXELS[0], PIXELS[1, :, :, 0]]))
    save("f/4.png", PIXELS[0].astype(np.uint16) * 257)
    ibsync_data("images", "photos", "out", "--encoded")
    kept, gray, with_alpha, deep = (datum for key, datum in records() if "_f/" in key)
    assert (kept.encoded, kept.data) == (True, jpeg.read_bytes())
    np.testing.assert_array_equal(pixels(gray), PIXELS[0][:, :, [0, 0, 0]])
    np.testing.assert_array_equal([pixels(with_alpha), pixels(deep)], [PIXELS[0]] * 2)


def test_format_chooses_the_compression():
    ibsync_data("images", "photos", "out", "--format", "jpg", "--resize", "4", "--gray")
    for _, datum in records():
        assert (datum.data[:2], pixels(datum).shape) == (b"\xff\xd8", (4, 4, 1))


def test_a_path_longer_than_a_key_may_be():
    save(f"zebras/{'/'.join(['x' * 200] * 3)}.png", PIXELS[0])
    ibsync_data("images", "photos", "out")
    assert [datum.label for key, datum in records() if len(key) == 511] == [2]


def test_a_database_grows_through_many_transactions(monkeypatch):
    monkeypatch.setattr(database, "_TRANSACTION_BYTES", 1 << 20)
    expected = [(f"{label:02}", Datum(data=bytes(300_000), label=label)) for label in range(30)]
    write_lmdb(Path("out"), ((key.encode(), datum) for key, datum in expected), len(expected))
    assert records() == expected


@pytest.mark.parametrize("options", [[], ["--encoded"]])
def test_mean(options, capsys):
    ibsync_data("images", "photos", "out", "--mean", "new/mean", *options)
    expected = PIXELS.mean(0).transpose(2, 0, 1)
    np.testing.assert_allclose(blobproto.read(Path("new/mean")), expected[None], rtol=1e-6)
    assert f"By channel: mean_value: {expected[0].mean():.6g} " in capsys.readouterr().out


def test_mean_of_one_record_of_floats():
    write_lmdb(Path("db"), [(b"0", Datum(channels=2, height=1, width=1, float_data=[-1, 3]))], 1)
    ibsync_data("mean", "db", "mean")
    assert blobproto.read(Path("mean")).ravel().tolist() == [-1, 3]


@pytest.mark.parametrize("given", ["db", "db/data.mdb"])
def test_a_mean_does_not_replace_its_database(given):
    write_lmdb(Path("db"), [(b"0", Datum(channels=1, height=1, width=1, data=b"a"))], 1)
    with pytest.raises(InputError, match="is the database itself"):
        ibsync_data("mean", given, "db/data.mdb")
    assert len(records("db")) == 1


def test_images_of_several_sizes_are_stored_but_have_no_mean(capsys):
    save("dogs/small.png", PIXELS[0, :2])
    ibsync_data("images", "photos", "out")
    assert "differ in size" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"dogs/small.png of out is 3 x 2 x 8, but .* 3 x 6 x 8"):
        ibsync_data("mean", "out", "mean")


@pytest.mark.parametrize(
    ("datum", "message"),
    [
        (Datum(channels=1, height=2, width=2, data=b"abc"), "record 0 of db is corrupt"),
        (Datum(channels=-1, height=1, width=1, data=b"abc"), "record 0 of db is corrupt"),
        (Datum(encoded=True, data=b"abc"), "record 0 of db .* not an image"),
        (Datum(channels=1, height=1, width=1, float_data=[np.nan]), "db holds .* not finite"),
    ],
)
def test_mean_names_a_bad_record(datum, message):
    write_lmdb(Path("db"), [(b"0", datum)], 1)
    with pytest.raises(InputError, match=message):
        ibsync_data("mean", "db", "mean")
    assert not Path("mean").exists()


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


@pytest.mark.parametrize(
    ("spoil", "arguments", "message"),
    [
        (lambda: cut(save("dogs/z.jpg", PIXELS[0])), ["photos"], "dogs/z.jpg is cut short"),
        (lambda: Path("photos/dogs/z.png").touch(), ["photos"], "dogs/z.png .* not an image"),
        (lambda: save("loose.png", PIXELS[0]), ["photos"], "loose.png is in no subfolder"),
        (lambda: Path("photos/dogs/up").symlink_to(".."), ["photos"], "dogs/up links to a folder"),
        (lambda: Path("empty").mkdir(), ["empty"], "empty has no images"),
        (
            lambda: write_lines("c", "cats"),
            ["photos", "--classes", "c"],
            'not list the class "dogs"',
        ),
        (lambda: write_lines("c", "a a"), ["photos", "--classes", "c"], "two classes of one name"),
        (lambda: write_lines("l", " a.png,1"), ["l"], 'l:2: "a.png,1" has "," before its label'),
        (lambda: write_lines("l", "a.png\t9999999999"), ["l"], "l:1: .* 32 bits"),
        (lambda: write_lines("l", " "), ["l"], "l lists nothing"),
        (lambda: None, ["list.txt"], 'list.txt:1 lists "cats/a.png", which does not exist'),
        (lambda: None, ["absent"], "absent cannot be read"),
        (lambda: None, ["photos", "--root", "x"], "--root is for a list"),
        (lambda: None, ["list.txt", "--classes", "x"], "--classes is for a folder"),
    ],
)
def test_bad_input_is_named_and_leaves_no_database(spoil, arguments, message):
    spoil()
    before = set(Path().iterdir())
    with pytest.raises(InputError, match=message):
        ibsync_data("images", arguments[0], "out", *arguments[1:])
    assert set(Path().iterdir()) == before


def test_an_existing_output_is_not_replaced():
    ibsync_data("images", "photos", "out")
    with pytest.raises(InputError, match="out exists already"):
        ibsync_data("images", "photos", "out", "--gray")
    assert_all_in_order()


@pytest.mark.parametrize("size", ["0", "5x", "3x0", "-1", "99999", "a"])
def test_a_bad_size(size, capsys):
    with pytest.raises(SystemExit):
        ibsync_data("images", "photos", "out", f"--resize={size}")
    assert "is not a size" in capsys.readouterr().err


@pytest.mark.real_caffe
@needs_caffe
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([], []),
        (["--resize", "11x4"], ["--resize_width=11", "--resize_height=4"]),
        (["--gray"], ["--gray"]),
        (["--encoded"], ["--encoded"]),
    ],
)
def test_records_and_mean_are_caffes(ours, theirs):
    # Each JPEG library fills in subsampled colours in its own way, so this file has them all.
    full = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    cv2.imwrite("photos/dogs/f.jpg", PIXELS[0], full)
    Path("list.txt").write_text("cats/a.png 4\ndogs/c d.png 0\ndogs/f.jpg 7\n")
    ibsync_data("images", "list.txt", "out", "--root", "photos", "--mean", "our mean", *ours)
    caffe_tool("convert_imageset", *theirs, "photos/", "list.txt", "theirs")
    assert records() == records("theirs")
    caffe_tool("compute_image_mean", "out", "their mean")
    np.testing.assert_allclose(*(blobproto.read(Path(f"{who} mean")) for who in ("our", "their")))


@pytest.mark.real_caffe
@needs_caffe
def test_mean_of_a_leveldb():
    caffe_tool("convert_imageset", "--backend=leveldb", "photos/", "list.txt", "db")
    ibsync_data("mean", "db", "mean")
    np.testing.assert_allclose(blobproto.read(Path("mean"))[0], PIXELS.mean(0).transpose(2, 0, 1))

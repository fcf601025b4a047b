"""The data layers: against real Caffe where it is not random, and statistically where it is."""

import contextlib
import errno
import itertools
import math
import shutil
import threading
import tracemalloc
from collections import Counter
from pathlib import Path

import cv2
import h5py
import lmdb
import numpy as np
import pytest

from ibsync.caffe.caffe_pb2 import Datum
from ibsync.caffe.datasets.mean import save_mean
from ibsync.caffe.formats.netspec import load_net
from ibsync.caffe.net.net import Net
from ibsync.caffe.readers import images
from ibsync.caffe.readers.lmdb_file import LmdbFile
from ibsync.errors import InputError

CASE_DATA = Path(__file__).parent / "conformance/cases/_data"
FULL_COLOUR = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]


@pytest.fixture
def read(project):
    """Returns the data and the labels of a layer's first batches, one after another."""

    def run(kind, settings, batches=1, *, train=True, seed=0, name="read.prototxt"):
        layer = f'name: "in" type: "{kind}" top: "data" top: "label" {settings}'
        Path(name).write_text(f"layer {{ {layer} }}")
        net = Net(load_net(name, train=train), seed=seed).build()
        try:
            tops = [net.forward(batch).tops for batch in range(batches)]
        finally:
            net.close()
        return [np.concatenate([each[top] for each in tops]) for top in ("data", "label")]

    return run


def database(source="train_lmdb", batch_size=8, transform=""):
    settings = f'source: "{source}" backend: LMDB batch_size: {batch_size}'
    return "Data", f"data_param {{ {settings} }} transform_param {{ {transform} }}"


def image_list(settings="", transform="", batch_size=4):
    settings += f' source: "list.txt" batch_size: {batch_size}'
    return "ImageData", f"image_data_param {{ {settings} }} transform_param {{ {transform} }}"


def write_photos(suffix, options=(), gray=False):
    """Four smooth pictures of different sizes, and their list."""
    rng = np.random.default_rng(0)
    for label in range(4):
        coarse = rng.integers(0, 256, (3, 3, 1 if gray else 3), np.uint8)
        photo = cv2.resize(coarse, (50 + 3 * label, 41 - label), interpolation=cv2.INTER_CUBIC)
        cv2.imwrite(f"{label}.{suffix}", photo, options)
    Path("list.txt").write_text("".join(f"{label}.{suffix} {label}\n" for label in range(4)))
    return [Path(f"{label}.{suffix}").read_bytes() for label in range(4)]


def assert_even(draws, outcomes):
    """Pearson's test, at five deviations of its statistic."""
    counts, outcomes = Counter(draws), list(outcomes)
    assert set(counts) == set(outcomes)
    mean, freedom = counts.total() / len(outcomes), len(outcomes) - 1
    assert sum((n - mean) ** 2 / mean for n in counts.values()) < freedom + 5 * (2 * freedom) ** 0.5


CAFFE_READS = """
import sys, caffe, numpy
for name in sys.argv[1:]:
    net = caffe.Net(name, caffe.TEST)
    if net.layers[0].type == "MemoryData":
        given = numpy.load("given.npz")
        net.set_input_arrays(given["data"], given["label"])
    tops = [[net.forward(blobs=["data"])["data"].copy(), net.blobs["label"].data.copy()]
            for _ in range(3)]
    numpy.savez(name, *map(numpy.concatenate, zip(*tops)))
"""


def caffes_batches(name):
    with np.load(f"{name}.npz") as file:
        return file["arr_0"], file["arr_1"]


@pytest.mark.real_caffe
@pytest.mark.parametrize(
    ("suffix", "options", "gray", "worst", "typical"),
    [
        ("png", (), False, 0, 0),
        ("bmp", (), True, 0, 0),
        ("jpg", (), True, 0, 0),
        ("jpg", FULL_COLOUR, False, 1, 0.05),
        # Caffe's IJG library and OpenCV's libjpeg-turbo fill in halved colours differently.
        ("jpg", (), False, 16, 1.5),
    ],
    ids=["png", "gray bmp", "gray jpeg", "jpeg", "subsampled jpeg"],
)
def test_decoding_and_resizing(project, read, real_caffe, suffix, options, gray, worst, typical):
    project.write_lmdb("encoded", write_photos(suffix, options, gray))
    save_mean(Path("mean"), np.random.default_rng(0).random((3, 20, 27)) * 255)
    layers = [
        image_list("new_height: 20 new_width: 27", 'mean_file: "mean" crop_size: 15'),
        image_list("new_height: 64 new_width: 77", "mean_value: [1, 2, 3] scale: 0.5"),
        image_list("is_color: false", "crop_size: 30", batch_size=3),
        database("encoded", 3, "crop_size: 31"),
        database("encoded", 3, "crop_size: 31 force_color: true"),
        database("encoded", 3, "crop_size: 31 force_gray: true mean_value: 9"),
    ]
    ours = {
        f"net{index}": read(*layer, 3, train=False, name=f"net{index}")
        for index, layer in enumerate(layers)
    }
    real_caffe("python", "-c", CAFFE_READS, *ours)
    for name, (data, labels) in ours.items():
        theirs = caffes_batches(name)
        assert data.shape == theirs[0].shape and labels.tolist() == theirs[1].tolist()
        errors = np.abs(data - theirs[0])
        assert errors.max() <= worst + 1e-4 and errors.mean() <= typical + 1e-4, name


def write_windows(*windows):
    write_photos("png")
    Path("windows").write_text("\n".join(["# 0", "0.png", "3 41 50", f"{len(windows)}", *windows]))


@pytest.mark.real_caffe
def test_windows_are_cut_as_caffe_cuts_them(read, real_caffe):
    """With one window of each kind, nothing is left to chance."""
    write_windows("3 0.9 -0 2 30 12", "2 0.1 33 9 49 40")
    save_mean(Path("mean"), np.random.default_rng(0).random((3, 24, 24)) * 255)
    ours = {}
    for pad, mode, mean in itertools.product(
        (0, 3), ("warp", "square"), ('mean_file: "mean"', "mean_value: [9, 8, 7]")
    ):
        settings = f'source: "windows" batch_size: 4 scale: 0.5 context_pad: {pad}'
        settings = f'window_data_param {{ {settings} crop_mode: "{mode}" }}'
        settings += f" transform_param {{ crop_size: 19 {mean} }}"
        name = f"net{len(ours)}"
        ours[name] = read("WindowData", settings, 3, train=False, name=name)
    real_caffe("python", "-c", CAFFE_READS, *ours)
    for name, tops in ours.items():
        for found, expected in zip(tops, caffes_batches(name), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=Path(name).read_text())


@pytest.mark.real_caffe
def test_memory_data_and_hdf5_output(project, real_caffe):
    data, labels = project.images.astype("f"), np.arange(8, dtype="f")
    np.savez("given", data=data, label=labels)
    Path("memory").write_text("""
        layer { name: "in" type: "MemoryData" top: "data" top: "label"
                memory_data_param { batch_size: 4 channels: 3 height: 6 width: 6 } }
    """)
    Path("output").write_text(f"""{Path("memory").read_text()}
        layer {{ name: "out" type: "HDF5Output" bottom: "data" bottom: "label"
                 hdf5_output_param {{ file_name: "out.h5" }} }}
    """)
    # Caffe can write only one batch.
    once = CAFFE_READS.replace("range(3)", 'range(3 if name == "memory" else 1)') + "del net"
    real_caffe("python", "-c", once, "memory", "output")
    Path("out.h5").rename("theirs.h5")
    net = Net(load_net("output")).build()
    net.layers[0].set_arrays(data, labels)
    for batch in range(3):
        net.forward(batch)
    net.close()
    with h5py.File("out.h5") as ours, h5py.File("theirs.h5") as theirs:
        for key, expected in zip(("data", "label"), caffes_batches("memory"), strict=True):
            np.testing.assert_array_equal(ours[key][:4], theirs[key], strict=True)
            np.testing.assert_array_equal(ours[key][()].ravel(), expected.ravel())


def test_solvers_write_an_hdf5_output_each(project):
    output = 'bottom: "data" bottom: "label" hdf5_output_param { file_name: "out.h5" }'
    project.edit(
        'layer { name: "fc"', f'layer {{ type: "HDF5Output" {output} }} layer {{ name: "fc"'
    )
    Path("out.h5").write_text("from an earlier run")
    solvers = [project.solver(), project.solver()]
    for iteration in range(3):
        solvers[iteration % 2].step(iteration)
    for solver in solvers:
        solver.close()
    for name, labels in (("out.h5", [0, 1, 2, 6, 7, 0]), ("out.h5.1", [3, 4, 5])):
        with h5py.File(name) as file:
            assert file["label"][()].ravel().tolist() == labels


def test_without_locks_no_hdf5_output_is_written_twice(project, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    output = 'bottom: "data" bottom: "label" hdf5_output_param { file_name: "out.h5" }'
    project.edit(
        'layer { name: "fc"', f'layer {{ type: "HDF5Output" {output} }} layer {{ name: "fc"'
    )
    for iteration, solver in enumerate([project.solver(), project.solver()]):
        solver.step(iteration)
    for name, labels in (("out.h5", [0, 1, 2]), ("out.h5.1", [3, 4, 5])):
        with h5py.File(name) as file:
            assert file["label"][()].ravel().tolist() == labels


def test_crops_and_mirrors_are_even_and_the_mean_follows_them(project, read):
    places = np.arange(30, dtype=np.uint8).reshape(1, 5, 6)
    project.write_lmdb("places", [3 * places])
    save_mean(Path("mean"), 2.0 * places)
    layer = database("places", 100, 'crop_size: 3 mirror: true mean_file: "mean"')
    windows = [places[0, y : y + 3, x : x + 3] for y in range(3) for x in range(4)]
    for train, choices in ((True, windows), (False, [places[0, 1:4, 1:4]])):
        data, _ = read(*layer, 24, train=train)
        outcomes = [tuple(each.flat) for window in choices for each in (window, window[:, ::-1])]
        assert_even([tuple(image.flat) for image in data], outcomes)


def shuffled(kind):
    if kind == "ImageData":
        write_photos("bmp")
        return image_list("shuffle: true new_height: 1 new_width: 1", batch_size=10)
    for name, rows in (("a", [0, 1]), ("b", []), ("c", [2, 3])):
        with h5py.File(name, "w") as file:
            file["data"] = file["label"] = np.array(rows, float)
    Path("list.txt").write_text("a\nb\nc\n")
    return kind, 'hdf5_data_param { source: "list.txt" batch_size: 10 shuffle: true }'


@pytest.mark.parametrize("kind", ["ImageData", "HDF5Data"])
def test_each_epoch_is_a_fresh_even_shuffle(read, kind):
    layer = shuffled(kind)
    orders = list(itertools.permutations(range(4)))
    if kind == "HDF5Data":  # As in Caffe, a file's rows stay together.
        orders = [order for order in orders if order[0] // 2 == order[1] // 2]
    labels = read(*layer, 4 * len(orders))[1]
    assert_even(map(tuple, labels.reshape(-1, 4)), orders)
    assert read(*layer, 3)[1].tolist() == labels[:30].tolist()
    assert read(*layer, 3, seed=1)[1].tolist() != labels[:30].tolist()


def test_rand_skip_is_even(read):
    write_photos("bmp")
    layer = image_list("rand_skip: 3", batch_size=1)
    assert_even([read(*layer, seed=seed)[1][0] for seed in range(45)], range(3))


def test_windows_are_drawn_evenly_in_the_set_proportion(read):
    write_windows(*(f"{n} {overlap} 1 1 9 9" for n, overlap in enumerate([0, 0.5, 0.8, 1, 0.4])))
    settings = 'source: "windows" batch_size: 8 fg_fraction: 0.75 bg_threshold: 0.3'
    layer = f"window_data_param {{ {settings} }} transform_param {{ crop_size: 4 mirror: true }}"
    data, labels = read("WindowData", layer, 40)
    assert not labels.reshape(-1, 8)[:, :2].any()
    assert_even(labels.reshape(-1, 8)[:, 2:].flat, [1, 2, 3])
    assert_even((x.tobytes() for x in data), [data[0].tobytes(), data[0, :, :, ::-1].tobytes()])


def test_the_next_batch_is_decoded_while_this_one_is_used(project, monkeypatch):
    decoded, decode = threading.Semaphore(0), images.decode
    monkeypatch.setattr(images, "decode", lambda *given: (decode(*given), decoded.release())[0])
    project.write_lmdb(
        "train_lmdb", [cv2.imencode(".png", x.T)[1].tobytes() for x in project.images]
    )
    project.solver().step(0)
    # One image for the shape, and two batches of three.
    assert all(decoded.acquire(timeout=60) for _ in range(7))


def test_memory_does_not_grow_with_the_database(project):
    with lmdb.open("large", 1 << 28, sync=False) as file, file.begin(write=True) as t:
        t.cursor().putmulti(((b"%08d" % n, bytes(900)) for n in range(100_000)), append=True)
    tracemalloc.start()
    try:
        with contextlib.closing(LmdbFile(Path("large"))) as reader:
            assert all(reader.read(n)[0] == b"%08d" % n for n in range(0, 100_000, 7))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_each_epoch_reads_each_page_once(project, monkeypatch):
    project.write_lmdb("pages", np.ones((300, 1, 28, 28), np.uint8))
    with contextlib.closing(LmdbFile(Path("pages"))) as reader:
        read, offsets = reader._read, []

        def noting(at, size):
            offsets.extend(range(at, at + size, reader._page_size))
            return read(at, size)

        monkeypatch.setattr(reader, "_read", noting)
        for epoch in range(2):
            offsets.clear()
            for position in range(300):
                reader.read(300 * epoch + position)
            # The branch page lies among the leaves, so reading ahead passes over it.
            assert len(offsets) - 1 <= len(set(offsets)) > 10
            repeated = {at for at in offsets if offsets.count(at) > 1}
            assert repeated <= {reader._root * reader._page_size}


@pytest.mark.parametrize("size", [10, 1500, 9000], ids=["small", "medium", "beyond a page"])
def test_records_can_be_read_in_any_order(project, size):
    rng = np.random.default_rng(size)
    records = sorted((rng.bytes(40), rng.bytes(rng.integers(size))) for _ in range(1500))
    with lmdb.open("random", 1 << 28, sync=False) as file, file.begin(write=True) as t:
        for index in rng.permutation(len(records)):
            t.put(*records[index])
    reader = LmdbFile(Path("random"))
    for position in rng.integers(5000, size=500).tolist():
        assert reader.read(position) == records[position % len(records)]
    reader.close()


def damaged(whole):
    """Yield a file cut at many places, then with runs of its bytes overwritten."""
    rng = np.random.default_rng(0)
    for size in sorted({0, 1, len(whole) - 1, *rng.integers(len(whole), size=25).tolist()}):
        yield True, whole[:size]
    for place in [*range(0, min(len(whole), 160), 4), *rng.integers(len(whole), size=50).tolist()]:
        yield False, (whole[:place] + b"\xfe" * 5 + whole[place + 5 :])[: len(whole)]


def check_damage(path, name, read_all):
    """A cut file is refused or reads as before. No damage gives anything but our own error."""
    expected, refused = read_all()[0], 0
    for is_cut, content in damaged(path.read_bytes()):
        path.write_bytes(content)
        try:
            found = read_all()[0]
        except InputError as error:
            assert name in str(error)
            refused += 1
        else:
            assert not is_cut or np.array_equal(found, expected), len(content)
    assert refused >= 10


@pytest.mark.parametrize("side", [12, 60], ids=["small records", "large records"])
def test_a_damaged_lmdb_is_named(project, read, side):
    project.write_lmdb("db_name", np.ones((24, 3, side, side), np.uint8))
    check_damage(Path("db_name/data.mdb"), "db_name", lambda: read(*database("db_name", 24)))


def test_a_damaged_leveldb_is_named(read):
    for source in CASE_DATA.glob("*leveldb*"):
        shutil.rmtree("db_name", ignore_errors=True)
        shutil.copytree(source, "db_name")
        largest = max(Path("db_name").iterdir(), key=lambda path: path.stat().st_size)
        layer = 'data_param { source: "db_name" batch_size: 40 }'
        check_damage(largest, "db_name", lambda layer=layer: read("Data", layer))
    assert Path("db_name").exists()


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tiff", "webp"])
def test_a_damaged_image_is_named(read, suffix):
    write_photos(suffix)
    layer = image_list("new_height: 9 new_width: 9")
    check_damage(Path(f"2.{suffix}"), f"2.{suffix}", lambda: read(*layer))


def test_a_damaged_mean_is_named(read):
    save_mean(Path("the_mean"), np.ones((3, 6, 6)))
    layer = database(transform='mean_file: "the_mean"')
    check_damage(Path("the_mean"), "the_mean", lambda: read(*layer))


def test_a_cut_hdf5_file_is_named(read):
    layer = shuffled("HDF5Data")
    Path("c").write_bytes(Path("c").read_bytes()[:-10])
    with pytest.raises(InputError, match=r"^c is cut short"):
        read(*layer)


@pytest.mark.parametrize(
    ("datum", "message"),
    [
        (Datum(channels=1, height=2, width=2, data=b"abc"), "3 values for an image of 1 x 2 x 2"),
        (Datum(channels=1, height=1, width=1, float_data=[math.nan]), "not finite"),
        (Datum(data=b"GIF", encoded=True), "not an image"),
        (Datum(channels=3, height=1, width=1, data=b"abc"), "of 3 x 1 x 1 in one batch"),
    ],
)
def test_a_bad_record_is_named(read, datum, message):
    with lmdb.open("train_lmdb") as file, file.begin(write=True) as t:
        t.put(b"00000005", datum.SerializeToString())
    with pytest.raises(InputError, match=f"record 00000005 of train_lmdb.*{message}"):
        read(*database())

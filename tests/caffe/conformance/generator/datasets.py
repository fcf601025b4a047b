"""Write the small random data files that the cases of one set share."""

import re
import shutil
import struct

import cv2
import h5py
import leveldb
import numpy as np
from caffe.proto import caffe_pb2

CLASSES = 3


def write_datasets(tools, folder, seed):
    folder.mkdir()
    rng = np.random.RandomState(seed)
    write_hdf5_sets(folder, rng)
    write_hdf5_parts(folder, rng)
    write_image_sets(tools, folder, rng)
    write_mnist_lmdb(tools, folder, rng)
    write_float_leveldb(folder / "float_leveldb", rng)
    write_infogain_matrix(folder / "infogain.binaryproto", rng)


def labels(rng, *shape, classes=CLASSES):
    """Shuffled labels in which every class is about equally common."""
    return rng.permutation(np.arange(np.prod(shape)) % classes).reshape(shape)


def with_ignored(rng, values, marker):
    return np.where(rng.rand(*values.shape) < 0.3, marker, values)


def write_hdf5(path, arrays, dtype="float32", **options):
    with h5py.File(str(path), "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array.astype(dtype), track_times=False, **options)


def write_hdf5_sets(folder, rng):
    """Write NAME.h5 and the list NAME.txt for each kind of input."""
    sets = {
        "vectors": dict(
            data=rng.randn(11, 5),
            other=rng.randn(11, 5),
            label=labels(rng, 11),
            target=rng.randn(11, 3),
            similar=labels(rng, 11, classes=2),
            flags=with_ignored(rng, labels(rng, 11, 3, classes=2), -1),
            soft=rng.rand(11, 3),
            keep=np.arange(11) % 3 != 1,
            index=labels(rng, 11),
        ),
        "images": dict(
            data=rng.randn(10, 2, 7, 6),
            label=labels(rng, 10),
            mask=with_ignored(rng, labels(rng, 10, 1, 7, 6), 255),
        ),
        "ties": dict(
            data=labels(rng, 7, 2, 5, 5), other=labels(rng, 7, 2, 5, 5), label=labels(rng, 7)
        ),
        "volumes": dict(data=rng.randn(6, 2, 4, 5, 4), label=labels(rng, 6)),
        # Rows are time steps of two streams; cont is 0 where a sequence starts.
        "sequences": dict(
            data=rng.randn(10, 2, 3),
            tokens=labels(rng, 10, 2, classes=6),
            label=labels(rng, 10, 2),
            cont=np.arange(20).reshape(10, 2) % 11 > 1,
        ),
    }
    for name, arrays in sets.items():
        write_hdf5(folder / f"{name}.h5", arrays)
        write_hdf5_list(folder / f"{name}.txt", [name])


def write_hdf5_parts(folder, rng):
    """One list of three files that differ in length, type and storage."""
    parts = [
        ("part_a", 5, "float32", None),
        ("part_b", 2, "float64", None),
        ("part_c", 3, "float32", "gzip"),
    ]
    for name, rows, dtype, compression in parts:
        arrays = dict(data=rng.randn(rows, 5), label=labels(rng, rows))
        write_hdf5(folder / f"{name}.h5", arrays, dtype, compression=compression)
    write_hdf5_list(folder / "parts.txt", [part[0] for part in parts])


def write_hdf5_list(path, names):
    path.write_text("".join(f"../_data/{name}.h5\n" for name in names))


def write_pngs(folder, name, count, height, width, rng):
    """Write colour images into NAME/ and list them with labels in NAME.txt."""
    (folder / name).mkdir()
    lines = []
    for index, label in enumerate(labels(rng, count)):
        pixels = rng.randint(0, 256, (height, width, 3)).astype(np.uint8)
        cv2.imwrite(str(folder / name / f"{index}.png"), pixels)
        lines.append(f"{name}/{index}.png {label}\n")
    (folder / f"{name}.txt").write_text("".join(lines))


def write_image_sets(tools, folder, rng):
    write_pngs(folder, "small", 7, 6, 6, rng)
    write_pngs(folder, "large", 5, 9, 11, rng)
    write_pngs(folder, "huge", 3, 28, 28, rng)  # Each needs an LMDB overflow page.
    for name in ("small", "large", "huge"):
        tools.run(folder, "convert_imageset", "./", f"{name}.txt", f"{name}_lmdb")
    tools.run(
        folder, "convert_imageset", "--encoded", "--encode_type=png", "./", "small.txt", "png_lmdb"
    )
    tools.run(folder, "convert_imageset", "--backend=leveldb", "./", "small.txt", "small_leveldb")
    for name in ("small", "large"):
        tools.run(folder, "compute_image_mean", f"{name}_lmdb", f"{name}_mean.binaryproto")
    for name in ("small", "large", "huge", "png"):
        trim_lmdb(tools, folder / f"{name}_lmdb")
    trim_leveldb(folder / "small_leveldb")
    shutil.rmtree(folder / "huge")
    (folder / "huge.txt").unlink()


def write_mnist_lmdb(tools, folder, rng, count=11, side=28):
    """MNIST-sized records, enough of them to need an LMDB branch page."""
    images, classes = folder / "images.idx", folder / "labels.idx"
    pixels = rng.randint(0, 256, count * side * side).astype(np.uint8)
    images.write_bytes(struct.pack(">4i", 2051, count, side, side) + pixels.tobytes())
    classes.write_bytes(
        struct.pack(">2i", 2049, count) + labels(rng, count).astype(np.uint8).tobytes()
    )
    tools.run(folder, "convert_mnist_data", images.name, classes.name, "mnist_lmdb")
    images.unlink()
    classes.unlink()
    trim_lmdb(tools, folder / "mnist_lmdb")


def write_float_leveldb(path, rng):
    """Datum.float_data records, inserted out of key order and kept in a table file."""
    database = leveldb.LevelDB(str(path))
    for key, label in zip(rng.permutation(7), labels(rng, 7)):
        datum = caffe_pb2.Datum(
            channels=2, height=4, width=3, label=int(label), float_data=rng.randn(24).tolist()
        )
        database.Put(b"%08d" % key, datum.SerializeToString())
    database.CompactRange()
    del database  # The only way to close it.
    trim_leveldb(path)


def write_infogain_matrix(path, rng):
    matrix = np.eye(CLASSES) + 0.5 * rng.rand(CLASSES, CLASSES)
    blob = caffe_pb2.BlobProto(
        num=1, channels=1, height=CLASSES, width=CLASSES, data=matrix.ravel().tolist()
    )
    path.write_bytes(blob.SerializeToString())


def trim_lmdb(tools, path):
    """Cut the data file to the pages in use and drop the lock file."""
    report = tools.run(path, "mdb_stat", "-e", ".")
    page_size = int(re.search(r"Page size: (\d+)", report).group(1))
    pages = int(re.search(r"Number of pages used: (\d+)", report).group(1))
    with (path / "data.mdb").open("r+b") as file:
        file.truncate(page_size * pages)
    (path / "lock.mdb").unlink()


def trim_leveldb(path):
    """Drop the lock and the diagnostic LOG. The numbered .log files hold data."""
    for name in ("LOCK", "LOG"):
        (path / name).unlink()

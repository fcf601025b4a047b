"""Text files as people save them, the folders that paths start in, and the limits on input."""

import os
import re
import sys
import unicodedata
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest

from harness import Process
from ibsync.caffe.formats import netspec, prototxt
from ibsync.caffe.formats.config import load_solver
from ibsync.errors import IBSyncError, InputError

SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "tabs": lambda text: re.sub(r"(?m) (?=\d$)|(?<=:) ", "\t", text).encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\t\n\n")).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "accents apart": lambda text: unicodedata.normalize("NFD", text).encode(),
    "joined with cat": lambda text: text.replace("\n", "\n\ufeff", 1).encode(),
}
DATA = 'data_param { source: "train_lmdb" backend: LMDB'


def use_list(project, kind):
    """Feed the net from a list, with spaces and accents in all paths."""
    Path("mes données").mkdir()
    if kind == "ImageData":
        for label, image in enumerate(project.images):
            Path(f"mes données/été {label}.png").write_bytes(cv2.imencode(".png", image.T)[1])
        lines, block = [f"mes données/été {n}.png {n}" for n in range(8)], "image_data_param"
    else:
        for part in range(2):
            with h5py.File(f"mes données/été {part}.h5", "w") as file:
                file["data"], file["label"] = project.images[part::2] / 99, np.arange(part, 8, 2)
        lines, block = [f"mes données/été {n}.h5" for n in range(2)], "hdf5_data_param"
        project.edit("transform_param { scale: 0.01 }", "")
    Path("liste à lire.txt").write_text("\n".join([*lines, ""]))
    project.edit('"Data"', f'"{kind}"')
    project.edit(DATA, f'{block} {{ source: "liste à lire.txt"')


@pytest.mark.parametrize("kind", ["ImageData", "HDF5Data"])
@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(project, kind, form):
    use_list(project, kind)
    expected = project.train(project.solver())
    for path in map(Path, ("solver.prototxt", "net.prototxt", "liste à lire.txt")):
        path.write_bytes(SAVED[form](path.read_text()))
    assert project.train(project.solver()) == expected


def test_names_that_are_not_utf_8_are_found_by_their_bytes(project):
    use_list(project, "ImageData")
    expected = project.train(project.solver())
    for path in Path("mes données").iterdir():
        path.rename(os.fsdecode(path.name.encode("latin-1")))
    path = Path("liste à lire.txt")
    path.write_bytes(path.read_text().replace("mes données/", "").encode("latin-1"))
    assert project.train(project.solver()) == expected


def test_a_list_in_another_code_page_names_files_by_their_bytes(project):
    use_list(project, "ImageData")
    expected = project.train(project.solver())
    folder = "あ写".encode("shift_jis")
    Path(os.fsdecode(folder)).mkdir()
    for label in range(8):
        Path(f"mes données/été {label}.png").rename(os.fsdecode(b"%s/%d.png" % (folder, label)))
    lines = [b"%s/%d.png %d\n" % (folder, label, label) for label in range(8)]
    Path("liste à lire.txt").write_bytes(b"".join(lines))
    assert project.train(project.solver()) == expected


def test_a_byte_of_no_known_encoding_matters_only_in_a_path(project):
    use_list(project, "ImageData")
    expected, unknown = project.train(project.solver()), "、".encode("shift_jis")
    Path("solver.prototxt").write_bytes(b"# %s\n" % unknown + Path("solver.prototxt").read_bytes())
    assert project.train(project.solver()) == expected
    Path("liste à lire.txt").write_bytes(unknown + b".png 0\n")
    with pytest.raises(InputError, match=r"^liste à lire.txt:1 .* save it as UTF-8"):
        project.solver()


def test_accents_in_a_locale_that_has_none(project):
    use_list(project, "ImageData")
    project.edit('name: "fc"', 'name: "entièrement"')
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    output = Process(["ibsync", "check", "solver.prototxt"], env=ascii_only).finish()
    assert "data: 3 x 3 x 6 x 6" in output and r"enti\xe8rement" in output


def test_lines_are_counted_as_an_editor_counts_them(project):
    project.edit("num_output", "num_outputs")
    Path("net.prototxt").write_bytes(SAVED["UTF-16"]("\n# é\n" + Path("net.prototxt").read_text()))
    with pytest.raises(InputError, match=r"^net.prototxt:8: "):
        project.solver()


def test_paths_start_in_the_working_folder_and_then_beside_the_file(project, monkeypatch):
    use_list(project, "ImageData")
    expected, solver = project.train(project.solver()), Path("solver.prototxt").resolve()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert project.train(project.solver(path=solver)) == expected
    Path("liste à lire.txt").write_text("mes données/été 0.png 9\n")
    with pytest.raises(InputError, match="has label 9"):
        project.solver(path=solver).step(0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.png", ':3 lists "a.png", which does not exist'),
        ("a.png 3000000000", ":3: .* 32 bits"),
        ("a.png 0", ':3 lists "a.png", which does not exist'),
        (r"photos\a.png 0", ":3 lists .* backslashes"),
    ],
)
def test_a_bad_line_of_a_list(project, line, message):
    use_list(project, "ImageData")
    Path("liste à lire.txt").write_text(f"mes données/été 0.png 0\n\n{line}\n")
    with pytest.raises(InputError, match=f"^liste à lire.txt{message}"):
        project.solver().step(0)


@pytest.mark.parametrize("file", ["solver.prototxt", "net.prototxt"])
def test_a_prototxt_cut_anywhere_runs_or_is_named(project, file):
    whole = Path(file).read_text()
    for size in range(len(whole)):
        Path(file).write_text(whole[:size])
        try:
            load_solver("solver.prototxt")
        except InputError as error:
            assert str(error).startswith(file)
        else:
            assert whole[:size].count("{") == whole[:size].count("}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layer { " * 100_000, "nested more than 16 deep"),
        ("name: " + "[" * 100_000, ""),
        ("#" * (prototxt.MAX_BYTES + 1), "larger than 16 MiB"),
        ("layer {}" * (netspec.MAX_LAYERS + 1), "more than 100000 layers"),
        ('name: "' + "x" * 1_000_000, ""),
        ("input_dim: " + "9" * 100_000, ""),
        (f'input: "x" input_shape {{ dim: {[1] * 33} }}', "would make a top"),
        (f'input: "x" input_shape {{ dim: {[2**40] * 3} }}', "would make a top"),
        (f'input: "x" input_shape {{ dim: {[10**6] * 3} }}', 'needs about .*top "x"'),
    ],
    ids=lambda value: value[:20],
)
def test_input_beyond_the_limits(project, text, message):
    Path("net.prototxt").write_text(text)
    with pytest.raises(InputError, match=f"^net.prototxt.*{message}") as caught:
        project.solver()
    assert len(str(caught.value)) < 500


def test_a_file_without_end(project):
    with pytest.raises(InputError, match="/dev/zero is larger than"):
        load_solver("/dev/zero")


@pytest.mark.parametrize(
    ("old", "new"), [("batch_size: 3", "batch_size: 4000000000"), ("put: 8", "put: 4000000000")]
)
def test_a_net_too_large_for_memory(project, old, new):
    project.edit(old, new)
    with pytest.raises(InputError, match=r"needs about .* allows .* largest part is .*4000000000"):
        project.solver()


def test_memory_that_runs_out_despite_the_estimate(project, monkeypatch):
    monkeypatch.setattr("ibsync.caffe.ops.memory.capacity_bytes", lambda _: 2**80)
    beyond_any_address_space = f"input_shape {{ dim: {[2**20, 2**20, 2**19]} }}"
    Path("net.prototxt").write_text(f'input: "x" {beyond_any_address_space}')
    with pytest.raises(IBSyncError, match="ran out of memory"):
        project.solver().step(0)


def test_the_work_of_building_grows_with_the_layers_and_no_faster(project):
    def lines_run(count):
        layers = (
            f'layer {{ name: "{n}" type: "Bias" bottom: "{n}" top: "{n + 1}" }}'
            for n in range(count)
        )
        Path("net.prototxt").write_text('input: "0" input_dim: [1, 1, 1, 1]\n' + "\n".join(layers))
        steps, before = [0], sys.gettrace()

        def count_step(*_):
            steps[0] += 1
            return count_step

        sys.settrace(count_step)
        try:
            project.solver()
        finally:
            sys.settrace(before)
        return steps[0]

    lines_run(1)  # Imports.
    assert lines_run(600) < 10.2 * lines_run(60)


def test_a_net_of_ten_thousand_layers_trains(project):
    chain = (
        f'layer {{ name: "{n}" type: "Bias" bottom: "{n}" top: "{n + 1}" }}' for n in range(10_000)
    )
    project.edit('top: "fc"', 'top: "0"')
    project.edit('layer { name: "loss', "\n".join([*chain, 'layer { name: "loss']))
    project.edit('bottom: "fc"', 'bottom: "10000"')
    solver = project.solver("base_lr=1e-5")
    assert solver.step(0).loss > solver.forward(0).loss

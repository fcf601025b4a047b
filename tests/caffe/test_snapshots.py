"""Snapshots resume exactly, pass between Caffe and ibsync, and are refused when damaged."""

import pickle
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest

from ibsync.caffe.caffe_pb2 import NetParameter, SolverState, V1LayerParameter
from ibsync.caffe.formats import blobproto, saved_files
from ibsync.caffe.solver import snapshot
from ibsync.caffe.solver.snapshot_contents import SnapshotContents
from ibsync.errors import InputError

both_formats = pytest.mark.parametrize("form", ["BINARYPROTO", "HDF5"])
RULES = {
    "SGD": "lr_policy=multistep gamma=0.5 stepvalue=2,6",
    "Nesterov": "lr_policy=step gamma=0.5 stepsize=3 iter_size=2",
    "AdaGrad": "momentum=0 lr_policy=poly power=2 weight_decay=0.1 regularization_type=L1",
    "RMSProp": "momentum=0 lr_policy=exp gamma=0.9 base_lr=0.001",
    "AdaDelta": "base_lr=1 delta=1e-6 clip_gradients=1",
    "Adam": "lr_policy=inv gamma=0.1 power=1 weight_decay=0.01",
}


def add_layers(project):
    """Blobs that are stored in another order, statistics, frozen blobs and shared ones."""
    conv = 'num_output: 3 kernel_size: 2 bias_term: false weight_filler { type: "xavier" }'
    for name in ("conv/a", "conv/b"):
        project.insert("Convolution", f'param {{ name: "w" }} convolution_param {{ {conv} }}', name)
    project.insert("BatchNorm")
    project.insert("Scale", "scale_param { bias_term: true } param { lr_mult: 0 }")


def read_batches_from(project, kind):
    source = {
        "ImageData": 'image_data_param { source: "list.txt" shuffle: true rand_skip: 5',
        "HDF5Data": 'hdf5_data_param { source: "list.txt" shuffle: true',
    }[kind]
    project.edit('"Data"', f'"{kind}"')
    project.edit('data_param { source: "train_lmdb" backend: LMDB', source)
    if kind == "HDF5Data":
        project.edit("transform_param { scale: 0.01 }", "")
        with h5py.File("all.h5", "w") as file:
            file["data"], file["label"] = project.images / 100, np.arange(8)
        Path("list.txt").write_text("all.h5")
    else:
        for label, image in enumerate(project.images):
            cv2.imwrite(f"{label}.png", image.transpose(1, 2, 0))
        Path("list.txt").write_text("".join(f"{label}.png {label}\n" for label in range(8)))


def assert_resumes_exactly(project, *overrides):
    overrides = (*overrides, "test_iter=1", "test_interval=1")
    unbroken = project.solver(*overrides)
    project.train(unbroken, 0, 3)
    unbroken.test()
    state = unbroken.snapshot(3).state
    resumed = project.solver(*overrides, seed=99)
    resumed.prefetch(range(3, 6))
    assert resumed.restore(state) == 3
    assert project.train(resumed, 3, 9) == project.train(unbroken, 3, 9)
    assert (resumed.digest(), resumed.test()) == (unbroken.digest(), unbroken.test())


@both_formats
@pytest.mark.parametrize("rule", RULES)
def test_a_resumed_run_equals_the_unbroken_one(project, form, rule):
    add_layers(project)
    project.insert("Dropout")
    project.edit("scale: 0.01", "scale: 0.01 crop_size: 5 mirror: true")
    assert_resumes_exactly(project, f"type={rule}", f"snapshot_format={form}", *RULES[rule].split())


@pytest.mark.parametrize("kind", ["ImageData", "HDF5Data"])
def test_shuffled_data_resumes_exactly(project, kind):
    read_batches_from(project, kind)
    assert_resumes_exactly(project)


@both_formats
def test_a_recurrent_state_resumes_exactly(project, form):
    flags = "dummy_data_param { shape { dim: [3, 3] } data_filler { value: 1 } }"
    project.edit(
        'layer { name: "fc"',
        f'layer {{ type: "DummyData" top: "on" {flags} }}\nlayer {{ name: "fc"',
    )
    lstm = 'num_output: 4 weight_filler { type: "xavier" }'
    project.insert("LSTM", f'bottom: "on" recurrent_param {{ {lstm} }}')
    assert_resumes_exactly(project, f"snapshot_format={form}")


def assert_same_weights(ours, theirs):
    ours, theirs = saved_files.read_model(Path(ours)), saved_files.read_model(Path(theirs))
    assert ours.keys() == theirs.keys()
    for name, blobs in theirs.items():
        assert ours[name].keys() == blobs.keys()
        for index, values in blobs.items():
            np.testing.assert_allclose(ours[name][index], values, 2e-3, 2e-4, err_msg=name)


@pytest.mark.real_caffe
@pytest.mark.parametrize(
    ("rule", "form"),
    [*((rule, "BINARYPROTO") for rule in RULES), ("SGD", "HDF5"), ("Adam", "HDF5")],
)
def test_each_resumes_the_others_snapshot(project, real_caffe, rule, form):
    """Caffe starts the data anew, so here four iterations make whole passes through it."""
    add_layers(project)
    project.edit("batch_size: 3", "batch_size: 4")
    if form == "HDF5":  # Caffe cannot write such names in this format.
        project.edit('name: "conv/a"', 'name: "a"')
        project.edit('name: "conv/b"', 'name: "b"')
    settings = f"type={rule} snapshot_format={form} snapshot=2 max_iter=8 {RULES[rule]}".split()
    ours = project.solver(*settings, "snapshot_prefix=ours")
    project.train(ours, 0, 4)
    state = ours.snapshot(4).state
    project.train(ours, 4, 8)
    expected = ours.snapshot(8).model

    Path("theirs.prototxt").write_text(str(project.solver(*settings).config.param))
    real_caffe("caffe", "train", "-solver", "theirs.prototxt", "-snapshot", state)
    theirs = {each: snapshot.paths("out", each, hdf5=form == "HDF5") for each in (6, 8)}
    assert_same_weights(expected, theirs[8].model)

    resumed = project.solver(*settings, "snapshot_prefix=resumed", seed=2)
    project.train(resumed, resumed.restore(theirs[6].state), 8)
    assert_same_weights(resumed.snapshot(8).model, theirs[8].model)


@pytest.mark.real_caffe
@both_formats
def test_caffe_scores_our_weights_as_we_do(project, real_caffe, form):
    add_layers(project)
    project.edit('name: "conv/a"', 'name: "a"')
    project.edit('name: "conv/b"', 'name: "b"')
    solver = project.solver(
        f"snapshot_format={form}", "snapshot_diff=true", "test_iter=3", "test_interval=1"
    )
    project.train(solver)
    options = "-model", "net.prototxt", "-weights", solver.snapshot(6).model, "-iterations", "3"
    loss = real_caffe("caffe", "test", *options).split("] Loss: ")[1].split()[0]
    assert float(loss) == pytest.approx(solver.test()[0].loss, rel=1e-4)


@pytest.mark.parametrize("version", ["V0", "V1"])
def test_weights_in_the_old_syntaxes(project, version):
    values, old = np.arange(872, dtype=np.float32), NetParameter()
    layer = old.layers.add(bottom=["data"], top=["fc"])
    if version == "V0":
        layer = layer.layer
        layer.type, layer.num_output, layer.det_context_pad = "innerproduct", 8, 1
    else:
        layer.type = V1LayerParameter.INNER_PRODUCT
    layer.name = "fc"
    layer.blobs.add(num=1, channels=1, height=8, width=108, data=values[:864])
    layer.blobs.add(num=1, channels=1, height=1, width=8, double_data=values[864:])
    Path("old.caffemodel").write_bytes(old.SerializeToString())
    solver = project.solver()
    solver.load_weights(["old.caffemodel"])
    np.testing.assert_array_equal(solver.weights[:872], values)


def test_later_weight_files_win(project):
    project.insert("Bias", 'bias_param { filler { type: "gaussian" } }')
    first = project.solver(seed=2)
    project.edit('name: "bias"', 'name: "other"')
    second = project.solver(seed=3)
    project.edit('name: "other"', 'name: "bias"')
    solver = project.solver()
    solver.load_weights([f"{first.snapshot(1).model},{second.snapshot(2).model}"])
    for layer, source in ((1, first), (2, second)):
        assert solver.net.layers[layer].blobs[0].data.equal(source.net.layers[layer].blobs[0].data)


@both_formats
def test_a_pair_can_be_moved(project, form):
    solver = project.solver(f"snapshot_format={form}")
    project.train(solver, 0, 3)
    Path("é t é").mkdir()
    _, state = (path.rename("é t é" / path) for path in solver.snapshot(3))
    resumed = project.solver(seed=2)
    resumed.snapshot(3)  # Another run takes the old place.
    resumed.restore(state)
    assert resumed.digest() == solver.digest()


@both_formats
@pytest.mark.parametrize("which", ["model", "state"])
def test_a_cut_snapshot_is_named(project, form, which):
    add_layers(project)
    project.edit("num_output: 8", "num_output: 1")  # A short file, to cut at every byte.
    project.edit('SoftmaxWithLoss" bottom: "fc" bottom: "label"', 'Reduction" bottom: "fc"')
    solver = project.solver(f"snapshot_format={form}")
    project.train(solver, 0, 3)
    pair = solver.snapshot(3)
    path = getattr(pair, which)
    whole = path.read_bytes()
    for size in range(0, len(whole), 1 if form == "BINARYPROTO" else 397):
        path.write_bytes(whole[:size])
        try:
            solver.restore(pair.state)
        except InputError as error:
            assert path.name in str(error)
        else:  # Only what holds no values may be missing.
            assert len(whole) - size < 100 and form == "BINARYPROTO"


@both_formats
@pytest.mark.parametrize("which", ["model", "state"])
def test_a_changed_byte_is_named_or_harmless(project, logged, form, which):
    solver = project.solver(f"snapshot_format={form}")
    project.train(solver, 0, 3)
    pair = solver.snapshot(3)
    expected = project.train(solver, 3, 5)
    path, rng = getattr(pair, which), np.random.default_rng(0)
    whole = path.read_bytes()
    for place in [*range(130), *rng.integers(len(whole), size=100)]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x11]) + whole[place + 1 :])
        try:
            start = solver.restore(pair.state)
        except InputError as error:
            assert path.name in str(error), place
        else:
            is_same = start == 3 and project.train(solver, 3, 5) == expected
            assert is_same or "holds no data position" in logged.text, place
        logged.clear()


def test_a_state_from_another_rule_net_or_version(project):
    state = project.solver().snapshot(3).state
    with pytest.raises(InputError, match="2 history blobs, but Adam on this net has 4"):
        project.solver("type=Adam").restore(state)
    project.edit("num_output: 8", "num_output: 9")
    with pytest.raises(InputError, match=r"history of 8 x 108 for .* which is 9 x 108"):
        project.solver().restore(state)
    message = SolverState.FromString(state.read_bytes())
    message.ibsync.version += 1
    state.write_bytes(message.SerializeToString())
    with pytest.raises(InputError, match="Upgrade ibsync"):
        project.solver().restore(state)


def test_a_file_beyond_the_limit_is_not_read(project):
    with Path("huge").open("wb") as file:
        file.truncate(blobproto.MAX_MESSAGE_BYTES + 1)
    with pytest.raises(InputError, match="huge is larger than 2047 MiB"):
        project.solver().load_weights(["huge"])


@both_formats
def test_layers_of_one_name_are_refused_unless_they_share_their_weights(project, form):
    for name in ("a", "b"):
        project.insert("Bias", 'param { name: "w" }', name)
    project.edit('name: "b"', 'name: "a"')
    assert_resumes_exactly(project, f"snapshot_format={form}")
    project.edit('name: "w"', 'name: "other"')
    with pytest.raises(InputError, match=r'^net.prototxt:6: layer "a" .* at net.prototxt:5'):
        project.solver(f"snapshot_format={form}")
    project.solver("snapshot=0", "snapshot_after_train=false").step(0)


@pytest.mark.parametrize("name", ["/fc/Gemm", "fc/", "a//b", "./fc"])
def test_names_that_hdf5_would_change_are_refused_at_the_start(project, name):
    project.edit('name: "fc"', f'name: "{name}"')
    with pytest.raises(InputError, match="HDF5 cannot keep"):
        project.solver("snapshot_format=HDF5")
    assert_resumes_exactly(project)


TESTS = "test_iter=1", "test_interval=1"


@pytest.fixture
def whole(project):
    """A solver that trains a Bias layer. The net is then changed to have it only in tests."""
    project.insert("Bias", 'bias_param { filler { type: "gaussian" } }')
    whole = project.solver(*TESTS, seed=2)
    project.edit('top: "bias"', 'top: "data" include { phase: TEST }')
    project.edit('bottom: "bias"', 'bottom: "data"')
    return whole


def test_weights_reach_a_layer_that_only_a_test_net_has(project, whole, logged):
    solver = project.solver(*TESTS)
    solver.load_weights([whole.snapshot(0).model])
    assert solver.test() == whole.test()
    assert "unused" not in logged.text


@both_formats
@pytest.mark.parametrize("built", [False, True], ids=["before the first test", "after it"])
def test_a_layer_that_only_a_test_net_has_is_resumed(project, whole, form, built):
    first, resumed = (project.solver(*TESTS, f"snapshot_format={form}") for _ in range(2))
    first.load_weights([whole.snapshot(0).model])
    if built:
        resumed.test()
    resumed.restore(first.snapshot(1).state)
    assert resumed.test() == whole.test()


def test_a_layer_that_only_a_test_net_has_passes_through_a_rank_that_never_tests(project, whole):
    first, other, resumed = (project.solver(*TESTS) for _ in range(3))
    first.load_weights([whole.snapshot(0).model])
    other.import_state(first.export_state())
    other.weights.copy_(first.weights)
    resumed.restore(other.snapshot(1).state)
    assert resumed.test() == other.test() == whole.test()


def test_a_layer_that_only_a_test_net_has_must_keep_its_shape(project, whole):
    first = project.solver(*TESTS)
    first.load_weights([whole.snapshot(0).model])
    state = first.snapshot(1).state
    project.edit("bias_param {", "bias_param { axis: 2")
    resumed = project.solver(*TESTS)
    resumed.restore(state)
    with pytest.raises(InputError, match=r'"bias" has a blob of 6, but one of 3 in the snapshot'):
        resumed.prepare_tests()


@both_formats
@pytest.mark.parametrize(
    ("done", "override", "restored"),
    [
        ([range(2), range(4, 5)], "iter_size=1", [range(2), range(4, 5)]),
        ([], "iter_size=1", []),
        ([range(3)], "iter_size=1", None),
        ([range(2), range(4, 5)], "iter_size=2", None),
    ],
)
def test_a_state_lists_the_iterations_that_were_done(project, form, done, override, restored):
    state = project.solver(f"snapshot_format={form}").snapshot(3, done=done).state
    resumed = project.solver(override)
    assert (resumed.restore(state), resumed.restored_done) == (3, restored)


@both_formats
def test_flat_weights_and_a_layout_make_a_snapshot(project, form):
    add_layers(project)
    overrides = (f"snapshot_format={form}", "type=Adam", "iter_size=2")
    solver = project.solver(*overrides)
    layout, position = pickle.loads(pickle.dumps(solver.layout)), solver.export_position()
    project.train(solver, 0, 3)
    contents = SnapshotContents.of_weights(solver.config, layout, position, 3, solver.weights)
    state = contents.write(snapshot.begin_run("out"), None).state
    resumed = project.solver(*overrides, seed=99)
    assert resumed.restore(state) == 3 and resumed.digest() == solver.digest()
    assert resumed.compute_gradients(3).loss == solver.compute_gradients(3).loss

"""A prototxt and a caffemodel as a torch module."""

import copy
import io
from pathlib import Path

import numpy as np
import pytest
import torch

from ibsync.caffe.net.module import load_caffe
from ibsync.errors import InputError

pytestmark = pytest.mark.usefixtures("trained")
MODEL = "out_iter_6.caffemodel"


@pytest.fixture
def trained(project):
    """The solver of a net with most kinds of state, after it has written MODEL."""
    conv = 'num_output: 4 kernel_size: 3 pad: 1 weight_filler { type: "msra" }'
    project.insert("Convolution", f"convolution_param {{ {conv} }}", "conv.1/3x3")
    project.insert("BatchNorm")
    project.insert("Scale", "scale_param { bias_term: true } param { lr_mult: 0 }", "train")
    project.insert("ReLU")
    project.insert("LRN")
    project.insert("Pooling", "pooling_param { kernel_size: 3 stride: 2 }")
    project.insert("Dropout")
    solver = project.solver("test_iter=1", "test_interval=1")
    project.train(solver)
    solver.snapshot(6)
    return solver


@pytest.fixture
def images(project):
    return torch.from_numpy(project.images * np.float32(0.01))


def test_it_gives_the_test_nets_results(trained, images):
    model = load_caffe("net.prototxt", MODEL)
    assert (model.inputs, model.outputs, model.training) == (("data",), ("fc",), False)
    loss = torch.nn.functional.cross_entropy(model(images)[:3], torch.arange(3))
    assert loss.item() == pytest.approx(trained.test()[0].loss, rel=1e-5)


def test_any_tops_can_be_asked_for(images):
    model = load_caffe("net.prototxt", MODEL, outputs=["loss", "fc", "train"])
    tops = model(images, label=torch.arange(8))
    assert list(tops) == ["loss", "fc", "train"] and tops["train"].min() < 0
    assert tops["loss"].allclose(torch.nn.functional.cross_entropy(tops["fc"], torch.arange(8)))


def test_it_trains_in_torch(images):
    torch.manual_seed(0)
    model = load_caffe("net.prototxt", MODEL).train()
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == [
        "params.train_.0"
    ]
    count = model.params["batchnorm"][2].item()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(80):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), torch.arange(8)).backward()
        optimizer.step()
    assert model.params["batchnorm"][2] > count + 70
    assert not torch.equal(model(images), model(images))
    assert model.eval()(images).argmax(1).tolist() == list(range(8))


def test_torchs_seed_decides_fillers_and_dropout(images):
    def run(seed):
        torch.manual_seed(seed)
        return load_caffe("net.prototxt").train()(images)

    assert torch.equal(run(1), run(1)) and not torch.equal(run(1), run(2))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_it_can_be_copied_saved_cast_traced_and_exported(images):
    model = load_caffe("net.prototxt", MODEL)
    expected = model(images)
    loaded = load_caffe("net.prototxt")
    loaded.load_state_dict(model.state_dict())
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    others = [loaded, copy.deepcopy(model), torch.load(file, weights_only=False)]
    others.append(torch.jit.trace(copy.deepcopy(model), images.flip(0)))
    others.append(torch.export.export(copy.deepcopy(model), (images.flip(0),)).module())
    doubled = copy.deepcopy(model).double()
    torch.nn.init.zeros_(model.params["fc"][0])
    for other in others:
        torch.testing.assert_close(other(images), expected)
    torch.testing.assert_close(doubled(images.double()).float(), expected, rtol=1e-4, atol=1e-4)


def test_shared_blobs_are_one_parameter(project, images):
    for name in ("a", "b"):
        project.insert("Bias", 'param { name: "both" }', name)
    model = load_caffe("net.prototxt").double()
    assert model.params["a"][0] is model.params["b"][0]
    assert sum(each is model.params["a"][0] for each in model.parameters()) == 1


def test_without_the_data_a_shape_is_asked_for(images):
    expected = load_caffe("net.prototxt", MODEL)(images)
    Path("train_lmdb").rename("elsewhere")
    with pytest.raises(InputError, match=r'net.prototxt:2: .* shapes=\{"data": '):
        load_caffe("net.prototxt", MODEL)
    model = load_caffe("net.prototxt", MODEL, shapes={"data": (1, 3, 6, 6)})
    assert torch.equal(model(images), expected)


def test_memory_data_is_fed_by_the_caller():
    Path("memory.prototxt").write_text("""
        layer { name: "in" type: "MemoryData" top: "x" top: "y"
                memory_data_param { batch_size: 2 channels: 1 height: 1 width: 1 } }
        layer { name: "loss" type: "EuclideanLoss" bottom: "x" bottom: "y" top: "loss" }
    """)
    model = load_caffe("memory.prototxt", outputs=["loss"])
    assert model(np.float32([1, 2]).reshape(2, 1, 1, 1), np.float32([3, 2])) == 1


def test_mistakes_are_named(project, images):
    with pytest.raises(InputError, match=r'no top "relu1". Did you mean "relu"'):
        load_caffe("net.prototxt", outputs=["relu1"])
    with pytest.raises(InputError, match=r'"x", but the inputs of net.prototxt are: data, label'):
        load_caffe("net.prototxt", shapes={"x": (1,)})
    with pytest.raises(InputError, match="one tensor for each of: data"):
        load_caffe("net.prototxt")(images, images)
    with pytest.raises(InputError, match="set up for 3 channels, but got 8 x 1 x 6 x 6"):
        load_caffe("net.prototxt")(images[:, :1])
    project.edit('name: "fc"', 'name: "head"')
    with pytest.warns(UserWarning, match="has no weights for head"):
        load_caffe("net.prototxt", MODEL)

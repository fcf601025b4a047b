"""A GPU makes large synthetic batches itself."""

import contextlib

import pytest
import torch

from ibsync.caffe.formats.netspec import load_net
from ibsync.caffe.net.net import Net


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("filler", "mean", "deviation"),
    [
        ('type: "uniform" min: 1 max: 4', 2.5, 0.866),
        ('type: "gaussian" mean: 2 std: 3', 2, 3),
        ('type: "constant" value: 7', 7, 0),
        ('type: "xavier"', 0, 0.01),
    ],
)
def test_dummy_data_has_its_distribution(tmp_path, where, filler, mean, deviation):
    (path := tmp_path / "net.prototxt").write_text(
        'layer { name: "data" type: "DummyData" top: "data" dummy_data_param { '
        f"shape {{ dim: 20 dim: 4 dim: 50 dim: 50 }} data_filler {{ {filler} }} }} }}"
    )
    with contextlib.closing(Net(load_net(path), device=where).build()) as net:
        net.context.runs_ahead = True
        first, second, again = (net.forward(batch).tops["data"] for batch in (0, 1, 0))
    assert torch.equal(first, again) and torch.equal(first, second) == (not deviation)
    assert float(first.mean()) == pytest.approx(mean, abs=0.02 * deviation + 1e-5)
    assert float(first.std()) == pytest.approx(deviation, rel=0.02)

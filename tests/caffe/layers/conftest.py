import pytest

from ibsync.caffe.formats.netspec import load_net
from ibsync.caffe.net.net import Net


@pytest.fixture
def build(tmp_path, user_modules):
    """Builds a net of one layer, whose bottoms come from Input layers: bottom0, bottom1, ..."""

    def make(layer, *shapes, train=True, **options):
        lines = [
            f'layer {{ name: "bottom{index}" type: "Input" top: "bottom{index}" input_param {{ '
            f"shape {{ {' '.join(f'dim: {size}' for size in shape)} }} }} }}"
            for index, shape in enumerate(shapes)
        ]
        path = tmp_path / "net.prototxt"
        path.write_text("\n".join([*lines, f"layer {{ {layer} }}"]))
        net = Net(load_net(path, train=train), **options)
        if options.get("shapes_only"):
            net.infer_shapes()
            return net
        return net.build()

    return make


@pytest.fixture
def simple(build):
    """Like `build`, but names and connects the layer itself. Its tops are top0, top1, ..."""

    def make(kind, settings, *shapes, tops=1, **options):
        blobs = [f'bottom: "bottom{index}"' for index in range(len(shapes))]
        blobs += [f'top: "top{index}"' for index in range(tops)]
        layer = f'name: "layer" type: "{kind}" {" ".join(blobs)} {settings}'
        return build(layer, *shapes, **options)

    return make

"""Finding and running users' classes. Their numbers are compared with Caffe's elsewhere."""

import itertools
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ibsync.errors import InputError

MINE = 'python_param { module: "mine" layer: "Mine" }'
SHIFT = 'python_param { module: "user_layers" layer: "Shift" }'


@pytest.fixture
def write_class(tmp_path):
    """Writes mine.py beside the net. The class's body starts on line 3."""

    def write(body):
        body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
        (tmp_path / "mine.py").write_text(f"import caffe\nclass Mine(caffe.Layer):\n{body}\n")

    return write


def test_blobs_start_with_the_values_from_setup_and_get_gradients(simple):
    net = simple("Python", f"{SHIFT} loss_weight: 0.5", (4, 3))
    blob = net.layers[-1].blobs[0]
    assert blob.data.tolist() == [0, 1, 2]
    for _ in range(2):  # The class adds to its gradient, so the second pass needs it cleared.
        net.backward(net.forward().loss)
        assert blob.gradient.tolist() == [2, 2, 2]


def test_tops_may_change_shape_and_are_not_overwritten_by_the_next_batch(simple, write_class):
    write_class("""
        size = 9
        def reshape(self, bottom, top):
            self.size -= 1
            top[0].reshape(self.size)
        def forward(self, bottom, top):
            top[0].data[...] = self.size
    """)
    net = simple("Python", MINE)
    first, second = (net.forward(batch).tops["top0"] for batch in range(2))
    assert (first.tolist(), second.tolist()) == ([7] * 7, [6] * 6)


def test_a_blob_that_forward_changes_keeps_the_change(simple, write_class):
    write_class("""
        def setup(self, bottom, top):
            self.blobs.add_blob(1)
        def forward(self, bottom, top):
            self.blobs[0].data[0] += 1
    """)
    net = simple("Python", MINE, (2,), tops=0)
    net.forward(0)
    net.forward(1)
    assert net.layers[-1].blobs[0].data.tolist() == [2]


SHUFFLES = """
    def setup(self, bottom, top):
        self.order = []
        top[0].reshape(1)
    def forward(self, bottom, top):
        import numpy, random
        self.order = self.order or numpy.random.permutation(6).tolist()
        top[0].data[0] = self.order.pop() + random.random() / 2
"""


def draw(net, batches):
    return [float(net.forward(batch).tops["top0"]) for batch in batches]


def test_a_data_layer_gives_each_solver_and_a_resumed_one_the_batches_asked_for(
    simple, write_class
):
    write_class(SHUFFLES)
    alone = draw(simple("Python", MINE), range(18))
    assert sorted(map(int, alone[6:12])) == list(range(6))
    for batches in (range(0, 18, 3), range(1, 18, 3), range(13, 18)):
        assert draw(simple("Python", MINE), batches) == [alone[batch] for batch in batches]
    assert draw(simple("Python", MINE, seed=5), range(18)) != alone


def test_a_slow_data_layer_repeats_no_batch_and_tells_why_it_takes_long(
    simple, write_class, monkeypatch, logged
):
    write_class(SHUFFLES)
    alone = draw(simple("Python", MINE), range(40))
    clock = SimpleNamespace(monotonic=itertools.count(step=100).__next__)
    monkeypatch.setattr("ibsync.caffe.layers.python.time", clock)
    for batches in (range(0, 40, 2), range(31, 40, 2)):
        assert draw(simple("Python", MINE), batches) == [alone[batch] for batch in batches]
    assert "has been run through 30 of the 31 batches before" in logged.text


def test_other_layers_draw_other_numbers_on_each_solver(simple, write_class):
    write_class(SHUFFLES)
    assert len({draw(simple("Python", MINE, (1,)), [batch])[0] for batch in range(4)}) == 4


def test_a_layers_own_seed_holds_and_the_callers_is_left_alone(simple, write_class):
    write_class("""
        def setup(self, bottom, top):
            import numpy
            self.random = numpy.random
            self.random.seed(3)
            top[0].reshape(1)
        def forward(self, bottom, top):
            top[0].data[0] = self.random.randint(1000)
    """)
    np.random.seed(8)
    drawn = draw(simple("Python", MINE), range(5))
    assert drawn == np.random.RandomState(3).randint(1000, size=5).tolist()
    assert np.random.random() == np.random.RandomState(8).random()


def test_propagate_down_reaches_backward(simple, write_class):
    write_class("""
        def forward(self, bottom, top): pass
        def backward(self, top, propagate_down, bottom):
            self.flags = list(propagate_down)
    """)
    net = simple("Python", f"{MINE} loss_weight: 1 propagate_down: [false, true]", (2,), (2,))
    inputs = {name: torch.ones(2, requires_grad=True) for name in ("bottom0", "bottom1")}
    net.forward(0, inputs).loss.backward()
    assert net.layers[-1].user.flags == [False, True]


def test_records_can_be_read_with_caffes_helpers(simple, write_class):
    write_class("""
        def reshape(self, bottom, top):
            top[0].reshape(1, 1, 2)
        def forward(self, bottom, top):
            from caffe.proto.caffe_pb2 import Datum
            caffe.set_mode_cpu()
            datum = Datum(channels=1, height=1, width=2, data=bytes([3, 250]))
            top[0].data[...] = caffe.io.datum_to_array(datum)
    """)
    assert simple("Python", MINE).forward().tops["top0"].tolist() == [[[3, 250]]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def setup(self, b, t): 1 / 0", r"setup of mine.Mine at .*mine.py:3: ZeroDivisionError"),
        ("def reshape(self, b, t): t[0].reshape(2.5)", r"reshape of .*mine.py:3: TypeError"),
        ("def forward(self, b, t): caffe.Net()", r"mine.py:3: .*stand-in for caffe has no Net"),
        ("def forward(self, b, t): pass", "backward of mine.Mine.*has no backward method"),
        ("print 'old'", r"import of mine.Mine: SyntaxError.*mine.py, line 3"),
        ("import not_installed", r"import of .*mine.py:3: .*No module named 'not_installed'"),
    ],
)
def test_a_fault_in_the_users_code_is_one_line_that_points_at_it(
    simple, write_class, body, message
):
    write_class(body)
    with pytest.raises(InputError, match=message) as caught:
        net = simple("Python", f"{MINE} loss_weight: 1", (2,))
        net.forward(0, {"bottom0": torch.ones(2, requires_grad=True)}).loss.backward()
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("", "needs python_param"),
        ('module: "absent" layer: "A"', '"absent", which is not on PYTHONPATH'),
        ('module: "user_layers.py" layer: "Shift"', "without .py"),
        ('module: "user_layers" layer: "np"', "user_layers.py has no class of that name"),
    ],
)
def test_a_class_that_cannot_be_found_is_refused(simple, settings, message):
    with pytest.raises(InputError, match=message):
        simple("Python", f"python_param {{ {settings} }}")


def test_a_check_does_not_run_the_users_code(simple, write_class, tmp_path):
    write_class(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    net = simple("Python", MINE, shapes_only=True)
    assert "mine.Mine" in str(net.context.missing[0])
    assert not (tmp_path / "ran").exists()

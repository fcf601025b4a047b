"""Draws nets and solvers that combine layers and settings in ways that nobody chose."""

import math
import random
from pathlib import Path

import h5py
import numpy as np

from ibsync.caffe.formats.netspec import load_net
from ibsync.caffe.net.net import Net
from ibsync.errors import InputError

# These read no top in their backward pass, so Caffe is right if the next layer overwrites it.
OVERWRITABLE = ("Convolution", "Deconvolution", "InnerProduct", "BatchNorm", "Bias")
FILLERS = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" std: 0.1 }'
AROUND_ONE = 'filler { type: "uniform" min: 0.5 max: 1.5 }'
# A bias of 0 that BatchNorm cancels would get its sign, and so its L1 decay, from rounding errors.
BIAS = "bias_term: true bias_filler { value: 0.1 }"


class Drawing:
    """Writes solver.prototxt, net.prototxt and their data into a new folder."""

    def __init__(self, folder, seed):
        self.folder, self.random = Path(folder).resolve(), random.Random(seed)
        self.folder.mkdir()
        self.lines, self.shapes, self.top, self.kind = [], {}, "data", "HDF5Data"
        self.write_data(np.random.default_rng(seed))
        self.convolution()
        steps = [self.convolution, self.pooling, self.activation, self.batch_norm] * 2
        steps += [self.lrn, self.scale, self.join, self.swap_halves, self.deconvolution]
        for _ in range(self.random.randint(2, 8)):
            self.pick(*steps)()
            if self.random.random() < 0.1:
                self.side_loss()
        self.head()
        self.write_solver()

    def pick(self, *choices):
        return self.random.choice(choices)

    def maybe(self, *settings, chance=0.3):
        return " ".join(each for each in settings if self.random.random() < chance)

    def write_data(self, rng):
        self.batch = self.pick(1, 2, 5, 8, 13, 16, 31)
        shape = self.pick(1, 2, 3, 4), self.random.randint(5, 18), self.random.randint(5, 18)
        with h5py.File(self.folder / "rows.h5", "w") as file:
            file["data"] = rng.standard_normal((37, *shape), np.float32)
            file["label"] = rng.integers(0, 4, 37).astype(np.float32)
            file["target"] = rng.random((37, 4), np.float32)
        (self.folder / "rows.txt").write_text(f"{self.folder}/rows.h5\n")
        source = f'source: "{self.folder}/rows.txt" batch_size: {self.batch}'
        self.add("HDF5Data", f"hdf5_data_param {{ {source} }}", [], ["data", "label", "target"])

    def add(self, kind, settings="", bottoms=None, tops=None, in_place=False):
        """Append a layer, unless it does not fit its bottoms or makes the net slow."""
        name, bottoms = f"n{len(self.lines)}", [self.top] if bottoms is None else bottoms
        in_place = in_place and self.kind in OVERWRITABLE and self.random.random() < 0.7
        tops = tops or (bottoms if in_place else [name])
        ends = [f'bottom: "{each}"' for each in bottoms] + [f'top: "{each}"' for each in tops]
        line = f'layer {{ name: "{name}" type: "{kind}" {" ".join(ends)} {settings} }}'
        path = self.folder / "net.prototxt"
        path.write_text("\n".join([*self.lines, line]))
        try:
            net = Net(load_net(path, train=True))
            net.infer_shapes()
            net.close()
        except InputError:
            return False
        if math.prod(net.tops[tops[0]].shape[1:]) > 12_000:
            return False
        self.shapes = {name: top.shape for name, top in net.tops.items()}
        self.lines.append(line)
        self.top, self.kind = tops[0], kind
        return True

    def pair(self, stem, field, *values):
        if self.random.random() < 0.3:
            return f"{stem}_h: {self.pick(*values)} {stem}_w: {self.pick(*values)}"
        return f"{field}: {self.pick(*values)}"

    def multipliers(self):
        return self.maybe(
            f"param {{ lr_mult: {self.pick(0, 0.5, 2)} decay_mult: {self.pick(0, 1, 3)} }}"
        )

    def convolution(self, kind="Convolution"):
        settings = [
            f"num_output: {self.pick(1, 2, 4, 6, 7, 12, 16, 20, 32)} {FILLERS}",
            self.pair("kernel", "kernel_size", 1, 2, 3, 3, 4, 5),
            self.pair("stride", "stride", 1, 1, 1, 2, 3),
            self.pair("pad", "pad", 0, 0, 1, 2, 3),
            self.maybe("bias_term: false", "group: 2", "dilation: 2", chance=0.2),
        ]
        self.add(kind, f"convolution_param {{ {' '.join(settings)} }} {self.multipliers()}")

    def deconvolution(self):
        self.convolution("Deconvolution")

    def pooling(self):
        kernel = self.pair("kernel", "kernel_size", 2, 2, 3, 4)
        window = (
            f"{kernel} {self.pair('stride', 'stride', 1, 2)} {self.pair('pad', 'pad', 0, 0, 1)}"
        )
        self.add("Pooling", f"pooling_param {{ pool: {self.pick('MAX', 'MAX', 'AVE')} {window} }}")

    def activation(self):
        kind = self.pick("ReLU", "ReLU", "ReLU", "PReLU", "ELU", "TanH", "Sigmoid", "BNLL")
        settings = self.maybe("relu_param { negative_slope: 0.2 }") if kind == "ReLU" else ""
        self.add(kind, settings, in_place=kind != "BNLL")

    def lrn(self):
        self.add("ReLU", in_place=True)
        others = self.maybe("beta: 0.6", "k: 2", "norm_region: WITHIN_CHANNEL")
        self.add("LRN", f"lrn_param {{ local_size: {self.pick(1, 3, 5, 9)} alpha: 0.4 {others} }}")

    def batch_norm(self):
        others = self.maybe("moving_average_fraction: 0.8")
        self.add("BatchNorm", f"batch_norm_param {{ eps: 0.02 {others} }}", in_place=True)
        if self.random.random() < 0.8:
            self.scale()

    def scale(self):
        others = self.maybe(BIAS, chance=0.6) + " " + self.maybe("num_axes: 2")
        settings = f"scale_param {{ {AROUND_ONE} {others} }} {self.multipliers()}"
        self.add("Scale", settings, in_place=True)

    def join(self):
        """Combine the top with what a branch makes of it."""
        start, shape = self.top, self.shapes[self.top]
        size = f"num_output: {shape[1]} kernel_size: 3 pad: 1 {FILLERS}"
        shared = f'param {{ name: "shared{shape[1]}" }}' * (self.random.random() < 0.5)
        self.add("Convolution", f"convolution_param {{ {size} }} {shared}")
        self.activation()
        blocked = self.maybe("propagate_down: [true, false]", chance=0.15)
        kind, settings = self.pick(
            ("Eltwise", ""),
            ("Eltwise", "eltwise_param { coeff: [0.5, -1] }"),
            ("Eltwise", "eltwise_param { operation: PROD }"),
            ("Concat", ""),
            ("Concat", "concat_param { axis: 3 }"),
        )
        self.add(kind, f"{settings} {blocked}", [start, self.top])

    def swap_halves(self):
        axis, halves = self.pick(1, 2, 3), [f"{side}{len(self.lines)}" for side in "ab"]
        if self.add("Slice", f"slice_param {{ axis: {axis} }}", tops=halves):
            self.add("Concat", f"concat_param {{ axis: {axis} }}", halves[::-1])

    def side_loss(self):
        main = self.top
        operation = f"operation: {self.pick('SUMSQ', 'MEAN')} coeff: 0.001"
        self.add("Reduction", f"reduction_param {{ {operation} }} loss_weight: 0.3")
        self.top = main

    def head(self):
        if self.random.random() < 0.3:
            self.add("Pooling", "pooling_param { pool: AVE global_pooling: true }")
        others = self.maybe("transpose: true", "bias_term: false")
        small = 'weight_filler { type: "gaussian" std: 0.05 }'
        self.add("InnerProduct", f"inner_product_param {{ num_output: 4 {small} {others} }}")
        scores, mode = self.top, self.pick("FULL", "VALID", "BATCH_SIZE")
        kind, truth, settings = self.pick(
            ("SoftmaxWithLoss", "label", ""),
            ("SoftmaxWithLoss", "label", f"loss_param {{ ignore_label: 1 normalization: {mode} }}"),
            ("HingeLoss", "label", "hinge_loss_param { norm: L2 }"),
            ("EuclideanLoss", "target", ""),
            ("SigmoidCrossEntropyLoss", "target", ""),
        )
        self.add(kind, f"{settings} {self.maybe('loss_weight: 0.4')}", [scores, truth])

    def write_solver(self):
        rule = self.pick(
            '"SGD" momentum: 0.8',
            '"SGD"',
            '"Nesterov" momentum: 0.6',
            '"AdaGrad" delta: 0.1',
            '"RMSProp" rms_decay: 0.7 delta: 0.1',
            '"AdaDelta" momentum: 0.8 delta: 0.01',
            '"Adam" momentum: 0.7 momentum2: 0.9 delta: 0.1',
            '"Adam" delta: 0.01',
        )
        policy = self.pick(
            '"fixed"',
            '"step" gamma: 0.6 stepsize: 1',
            '"multistep" gamma: 0.3 stepvalue: [0, 2, 2]',
            '"exp" gamma: 0.7',
            '"inv" gamma: 0.4 power: 1.3',
            '"poly" power: 0.6',
            '"sigmoid" gamma: -0.9 stepsize: 2',
        )
        others = self.maybe(
            "clip_gradients: 0.4", "weight_decay: 0.02", 'regularization_type: "L1"'
        )
        if self.batch > 1:  # Otherwise Caffe's Scale keeps only the last batch's gradient.
            others += " " + self.maybe("iter_size: 3")
        (self.folder / "solver.prototxt").write_text(
            f'net: "{self.folder}/net.prototxt" type: {rule} lr_policy: {policy} base_lr: 0.002\n'
            f"max_iter: 4 solver_mode: CPU {others}\n"
        )

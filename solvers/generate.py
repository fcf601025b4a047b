"""Writes net.prototxt for the five large nets. Run it again after changing one of them here."""

from dataclasses import dataclass, field
from pathlib import Path

MSRA = 'weight_filler { type: "msra" }'
IMAGENET_MEAN = "mean_value: 104 mean_value: 117 mean_value: 123"


def gaussian(std: float, bias: float = 0) -> str:
    weights = f'weight_filler {{ type: "gaussian" std: {std} }}'
    return f"{weights} bias_filler {{ value: {bias} }}" if bias else weights


@dataclass
class Net:
    """Collects one line for each layer. The methods return the name of the blob that they make."""

    name: str
    description: str
    lines: list[str] = field(default_factory=list)

    def text(self) -> str:
        header = [f"# {self.description}", "# Written by solvers/generate.py."]
        return "\n".join([*header, f'name: "{self.name}"', *self.lines, ""])

    def section(self, title: str) -> None:
        self.lines += ["", f"# {title}"]

    def layer(self, name: str, kind: str, bottoms: list[str], rest: str = "", top: str = "") -> str:
        blobs = [f'bottom: "{bottom}"' for bottom in bottoms] + [f'top: "{top or name}"']
        parts = ["layer {", f'name: "{name}" type: "{kind}"', *blobs, rest, "}"]
        self.lines.append(" ".join(filter(None, parts)))
        return top or name

    def data(self, folder: str, batch: int, side: int, classes: int, transform: str) -> str:
        self.section('LMDBs, or random images and labels at the stage "synthetic"')
        start = 'layer {\n  name: "data" type: "%s" top: "data" top: "label"\n'
        for split, size, mirror in (("train", batch, " mirror: true"), ("test", 50, "")):
            self.lines.append(
                start % "Data"
                + f'  include {{ phase: {split.upper()} not_stage: "synthetic" }}\n'
                + f'  data_param {{ source: "{folder}/{split}_lmdb" backend: LMDB '
                + f"batch_size: {size} }}\n  transform_param {{ {transform}{mirror} }}\n}}"
            )
        self.lines.append(
            start % "DummyData"
            + '  include { stage: "synthetic" }\n  dummy_data_param {\n'
            + f"    shape {{ dim: [{batch}, 3, {side}, {side}] }} "
            + 'data_filler { type: "uniform" min: -1 max: 1 }\n'
            + f"    shape {{ dim: {batch} }} "
            + f'data_filler {{ type: "uniform" max: {classes - 1} }}\n  }}\n}}'
        )
        return "data"

    def imagenet(self, batch: int, side: int, scale: float = 1) -> str:
        transform = f"crop_size: {side} {IMAGENET_MEAN}" + (f" scale: {scale}" * (scale != 1))
        return self.data("data/imagenet", batch, side, 1000, transform)

    def conv(self, name: str, x: str, outputs: int, settings: str) -> str:
        rest = f"convolution_param {{ num_output: {outputs} {settings} }}"
        return self.layer(name, "Convolution", [x], rest)

    def conv_bn(
        self, name: str, x: str, outputs: int, kernel: int | tuple[int, int], stride: int = 1,
        *, padded: bool = True, relu: bool = True,
    ) -> str:  # fmt: skip
        if isinstance(kernel, int):
            shape = f"kernel_size: {kernel}" + f" pad: {kernel // 2}" * (padded and kernel > 1)
        else:
            height, width = kernel
            shape = f"kernel_h: {height} kernel_w: {width} pad_h: {height // 2} pad_w: {width // 2}"
        shape += f" stride: {stride}" * (stride > 1)
        x = self.conv(name, x, outputs, f"{shape} bias_term: false {MSRA}")
        average = "batch_norm_param { moving_average_fraction: 0.9 }"
        self.layer(f"{name}/bn", "BatchNorm", [x], average, top=x)
        self.layer(f"{name}/scale", "Scale", [x], "scale_param { bias_term: true }", top=x)
        return self.relu(x) if relu else x

    def relu(self, x: str) -> str:
        return self.layer(f"{x}/relu", "ReLU", [x], top=x)

    def dropout(self, x: str, ratio: float) -> str:
        rest = f"dropout_param {{ dropout_ratio: {ratio} }}"
        return self.layer(f"{x}/drop", "Dropout", [x], rest, top=x)

    def pool(self, name: str, x: str, method: str, kernel: int, stride: int, pad: int = 0) -> str:
        shape = f"kernel_size: {kernel} stride: {stride}" + f" pad: {pad}" * (pad > 0)
        return self.layer(name, "Pooling", [x], f"pooling_param {{ pool: {method} {shape} }}")

    def global_pool(self, x: str) -> str:
        rest = "pooling_param { pool: AVE global_pooling: true }"
        return self.layer("pool", "Pooling", [x], rest)

    def dense(self, name: str, x: str, outputs: int, fillers: str = gaussian(0.01)) -> str:
        rest = f"inner_product_param {{ num_output: {outputs} {fillers} }}"
        return self.layer(name, "InnerProduct", [x], rest)

    def finish(self, scores: str, *, top_5: bool = True) -> "Net":
        bottoms, in_tests = [scores, "label"], "include { phase: TEST }"
        self.layer("loss", "SoftmaxWithLoss", bottoms)
        self.layer("accuracy", "Accuracy", bottoms, in_tests)
        if top_5:
            rest = f"accuracy_param {{ top_k: 5 }} {in_tests}"
            self.layer("accuracy_top5", "Accuracy", bottoms, rest)
        return self


def alexnet() -> Net:
    net = Net("AlexNet", "AlexNet (Krizhevsky, Sutskever and Hinton, 2012), for ImageNet.")
    x = net.imagenet(batch=128, side=227)
    convolutions = [
        (96, "kernel_size: 11 stride: 4", 0),
        (256, "kernel_size: 5 pad: 2 group: 2", 0.1),
        (384, "kernel_size: 3 pad: 1", 0),
        (384, "kernel_size: 3 pad: 1 group: 2", 0.1),
        (256, "kernel_size: 3 pad: 1 group: 2", 0.1),
    ]
    net.section("Five convolutions")
    for number, (outputs, shape, bias) in enumerate(convolutions, 1):
        x = net.relu(net.conv(f"conv{number}", x, outputs, f"{shape} {gaussian(0.01, bias)}"))
        if number <= 2:
            x = net.layer(f"norm{number}", "LRN", [x], "lrn_param { local_size: 5 alpha: 0.0001 }")
        if number in (1, 2, 5):
            x = net.pool(f"pool{number}", x, "MAX", 3, 2)
    net.section("Classifier")
    for name in ("fc6", "fc7"):
        x = net.dropout(net.relu(net.dense(name, x, 4096, gaussian(0.005, 0.1))), 0.5)
    return net.finish(net.dense("fc8", x, 1000))


def vgg16() -> Net:
    net = Net("VGG-16", "VGG-16 (Simonyan and Zisserman, 2014; configuration D), for ImageNet.")
    x = net.imagenet(batch=32, side=224, scale=0.017)
    for stage, (outputs, count) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], 1):
        net.section(f"Stage {stage}")
        for number in range(1, count + 1):
            x = net.conv(f"conv{stage}_{number}", x, outputs, f"kernel_size: 3 pad: 1 {MSRA}")
            net.relu(x)
        x = net.pool(f"pool{stage}", x, "MAX", 2, 2)
    net.section("Classifier")
    for name in ("fc6", "fc7"):
        x = net.dropout(net.relu(net.dense(name, x, 4096, gaussian(0.005))), 0.5)
    return net.finish(net.dense("fc8", x, 1000))


def residual(net: Net, name: str, x: str, path: list[tuple[int, int]], stride: int | None) -> str:
    """A block of convolutions, each (outputs, kernel). A stride gives it a projection shortcut."""
    net.section(f"Block {name}")
    shortcut = net.conv_bn(f"{name}/skip", x, path[-1][0], 1, stride, relu=False) if stride else x
    for number, (outputs, kernel) in enumerate(path, 1):
        step = stride if stride and number == 1 else 1
        x = net.conv_bn(f"{name}/conv{number}", x, outputs, kernel, step, relu=number < len(path))
    return net.relu(net.layer(name, "Eltwise", [shortcut, x]))


def resnet20() -> Net:
    net = Net("ResNet-20", "ResNet-20 (He, Zhang, Ren and Sun, 2015), for CIFAR-10.")
    x = net.data("data/cifar10", 128, 32, 10, 'mean_file: "data/cifar10/mean.binaryproto"')
    net.section("Stem")
    x = net.conv_bn("conv1", x, 16, 3)
    for stage, width in ((2, 16), (3, 32), (4, 64)):
        for block in "abc":
            stride = 2 if block == "a" and stage > 2 else None
            x = residual(net, f"res{stage}{block}", x, [(width, 3), (width, 3)], stride)
    net.section("Classifier")
    return net.finish(net.dense("fc", net.global_pool(x), 10), top_5=False)


def resnet50() -> Net:
    net = Net("ResNet-50", "ResNet-50 (He, Zhang, Ren and Sun, 2015), for ImageNet.")
    x = net.imagenet(batch=32, side=224)
    net.section("Stem")
    x = net.pool("pool1", net.conv_bn("conv1", x, 64, 7, 2), "MAX", 3, 2)
    for stage, width, blocks in ((2, 64, 3), (3, 128, 4), (4, 256, 6), (5, 512, 3)):
        for block in "abcdef"[:blocks]:
            stride = (1 if stage == 2 else 2) if block == "a" else None
            path = [(width, 1), (width, 3), (4 * width, 1)]
            x = residual(net, f"res{stage}{block}", x, path, stride)
    net.section("Classifier")
    return net.finish(net.dense("fc", net.global_pool(x), 1000))


def inception3() -> Net:
    net = Net("Inception v3", "Inception v3 (Szegedy and others, 2015), for ImageNet.")

    def branch(name: str, x: str, *path: tuple[int, int | tuple[int, int]]) -> str:
        for number, (outputs, kernel) in enumerate(path, 1):
            x = net.conv_bn(f"{name}{number}", x, outputs, kernel)
        return x

    def halve(name: str, x: str, outputs: int) -> str:
        return net.conv_bn(name, x, outputs, 3, 2, padded=False)

    def join(name: str, x: str, branches: list[str], pooled_outputs: int = 0) -> str:
        """Adds the pooling branch: a projected average, or the maximum where the grid halves."""
        if pooled_outputs:
            x = net.pool(f"{name}/pool", x, "AVE", 3, 1, pad=1)
            x = net.conv_bn(f"{name}/projection", x, pooled_outputs, 1)
        else:
            x = net.pool(f"{name}/pool", x, "MAX", 3, 2)
        return net.layer(name, "Concat", [*branches, x])

    x = net.imagenet(batch=32, side=299)
    net.section("Stem")
    x = net.conv_bn("conv2", halve("conv1", x, 32), 32, 3, padded=False)
    x = net.pool("pool1", net.conv_bn("conv3", x, 64, 3), "MAX", 3, 2)
    x = net.conv_bn("conv5", net.conv_bn("conv4", x, 80, 1), 192, 3, padded=False)
    x = net.pool("pool2", x, "MAX", 3, 2)

    for name, pooled_outputs in (("mixed5b", 32), ("mixed5c", 64), ("mixed5d", 64)):
        net.section(f"Block {name}, 35 x 35")
        a = branch(f"{name}/a", x, (64, 1))
        b = branch(f"{name}/b", x, (48, 1), (64, 5))
        c = branch(f"{name}/c", x, (64, 1), (96, 3), (96, 3))
        x = join(name, x, [a, b, c], pooled_outputs)

    net.section("Block mixed6a, down to 17 x 17")
    a = halve("mixed6a/a1", x, 384)
    b = halve("mixed6a/b3", branch("mixed6a/b", x, (64, 1), (96, 3)), 96)
    x = join("mixed6a", x, [a, b])

    wide, tall = (1, 7), (7, 1)
    for name, n in (("mixed6b", 128), ("mixed6c", 160), ("mixed6d", 160), ("mixed6e", 192)):
        net.section(f"Block {name}, 17 x 17")
        a = branch(f"{name}/a", x, (192, 1))
        b = branch(f"{name}/b", x, (n, 1), (n, wide), (192, tall))
        c = branch(f"{name}/c", x, (n, 1), (n, tall), (n, wide), (n, tall), (192, wide))
        x = join(name, x, [a, b, c], 192)

    net.section("Auxiliary classifier")
    side = net.conv_bn("aux/conv1", net.pool("aux/pool", x, "AVE", 5, 3), 128, 1)
    side = net.dense("aux/fc", net.conv_bn("aux/conv2", side, 768, 5, padded=False), 1000)
    net.layer("aux/loss", "SoftmaxWithLoss", [side, "label"], "loss_weight: 0.4")

    net.section("Block mixed7a, down to 8 x 8")
    a = halve("mixed7a/a2", branch("mixed7a/a", x, (192, 1)), 320)
    b = halve("mixed7a/b4", branch("mixed7a/b", x, (192, 1), (192, wide), (192, tall)), 192)
    x = join("mixed7a", x, [a, b])

    for name in ("mixed7b", "mixed7c"):
        net.section(f"Block {name}, 8 x 8")
        ends = [branch(f"{name}/a", x, (320, 1))]
        for fork in (branch(f"{name}/b", x, (384, 1)), branch(f"{name}/c", x, (448, 1), (384, 3))):
            ends.append(net.conv_bn(f"{fork}_wide", fork, 384, (1, 3)))
            ends.append(net.conv_bn(f"{fork}_tall", fork, 384, (3, 1)))
        x = join(name, x, ends, 192)

    net.section("Classifier")
    return net.finish(net.dense("fc", net.dropout(net.global_pool(x), 0.2), 1000))


NETS = (alexnet, inception3, resnet20, resnet50, vgg16)

if __name__ == "__main__":
    for make in NETS:
        (Path(__file__).parent / make.__name__ / "net.prototxt").write_text(make().text())

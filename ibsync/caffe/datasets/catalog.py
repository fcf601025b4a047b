"""The published data sets that ibsync knows: their files, where they are, and their hashes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from ibsync.caffe.datasets.formats import Split, read_cifar10, read_idx


@dataclass(frozen=True)
class PublishedFile:
    """One file of a data set.

    The publishers gzip the IDX files, Debian gzips them again differently, and many people keep
    them unpacked. So a `gzipped` file's name, size and hash are those of what is inside.
    """

    name: str
    size_bytes: int
    sha256: str
    gzipped: bool = False

    @property
    def published_name(self) -> str:
        return f"{self.name}.gz" if self.gzipped else self.name


@dataclass(frozen=True)
class Dataset:
    """A published data set."""

    name: str
    credit: str
    files: tuple[PublishedFile, ...]
    urls: tuple[str, ...]
    """Folders that hold the files, to be tried in this order."""
    read: Callable[[Mapping[str, bytes]], Iterator[Split]]
    debian_package: str | None = None


def _idx_files(*hashes: str) -> tuple[PublishedFile, ...]:
    sizes = {
        "train-images-idx3-ubyte": 47_040_016,
        "train-labels-idx1-ubyte": 60_008,
        "t10k-images-idx3-ubyte": 7_840_016,
        "t10k-labels-idx1-ubyte": 10_008,
    }
    return tuple(
        PublishedFile(name, size, sha256, gzipped=True)
        for (name, size), sha256 in zip(sizes.items(), hashes, strict=True)
    )


DATASETS = {
    dataset.name: dataset
    for dataset in (
        Dataset(
            name="fashion-mnist",
            credit="Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando)",
            files=_idx_files(
                "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
                "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
                "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
                "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
            ),
            urls=(
                "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion",
                "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
            ),
            read=read_idx,
            debian_package="dataset-fashion-mnist",
        ),
        Dataset(
            name="mnist",
            credit="MNIST, by Yann LeCun, Corinna Cortes and Christopher Burges",
            files=_idx_files(
                "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
                "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
                "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
                "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
            ),
            # The authors' own site is unreliable; these are TensorFlow's and torchvision's mirrors.
            urls=(
                "https://storage.googleapis.com/cvdf-datasets/mnist",
                "https://ossci-datasets.s3.amazonaws.com/mnist",
            ),
            read=read_idx,
        ),
        Dataset(
            name="cifar10",
            credit="CIFAR-10, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton",
            files=(
                PublishedFile(
                    "cifar-10-binary.tar.gz",
                    170_052_171,
                    "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
                ),
            ),
            urls=("https://www.cs.toronto.edu/~kriz",),
            read=read_cifar10,
        ),
    )
}

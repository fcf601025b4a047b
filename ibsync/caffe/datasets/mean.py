"""Mean images."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ibsync.caffe.caffe_pb2 import BlobProto


def save_mean(path: Path, mean: NDArray[np.float64]) -> None:
    """Write channels x height x width values with the four old axes, which every Caffe reads."""
    channels, height, width = mean.shape
    blob = BlobProto(
        num=1, channels=channels, height=height, width=width, data=mean.ravel().tolist()
    )
    path.write_bytes(blob.SerializeToString())

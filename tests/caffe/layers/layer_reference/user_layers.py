"""Python layers as people write them for Caffe. Real Caffe and ibsync both run this file."""

import ast

import caffe
import numpy as np


class Counter(caffe.Layer):
    """A data layer that reads in `reshape`, as those for images of many sizes do."""

    def setup(self, bottom, top):
        self.start = ast.literal_eval(self.param_str)["start"]

    def reshape(self, bottom, top):
        self.start += 1
        top[0].reshape(1, 2, 3)
        top[1].reshape(2)

    def forward(self, bottom, top):
        top[0].data[0] = self.start
        top[1].data[:] = self.phase == caffe.TRAIN, top[0].count + top[0].width

    def backward(self, top, propagate_down, bottom):
        pass


class SquaredError(caffe.Layer):
    def reshape(self, bottom, top):
        self.error = np.zeros_like(bottom[0].data)
        top[0].reshape(1)

    def setup(self, bottom, top):
        if len(bottom) != 2:
            raise Exception("Two bottoms are needed.")

    def forward(self, bottom, top):
        self.error[...] = bottom[0].data - bottom[1].data
        top[0].data[...] = (self.error**2).sum() / bottom[0].num

    def backward(self, top, propagate_down, bottom):
        for blob, wanted, sign in ((bottom[0], propagate_down[0], 2), (bottom[1], True, -2)):
            if wanted:
                blob.diff[...] = sign * top[0].diff[0] * self.error / blob.num


class Shift(caffe.Layer):
    """Adds a learnt row to each sample."""

    def setup(self, bottom, top):
        self.blobs.add_blob(bottom[0].channels)
        self.blobs[0].data[...] = np.arange(bottom[0].channels)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data + self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += top[0].diff.sum(axis=0)
        bottom[0].diff[...] = top[0].diff

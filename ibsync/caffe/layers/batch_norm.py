"""Batch normalisation, without the affine part, which Caffe leaves to a Scale layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ibsync.caffe.layers.base import Layer, Shape, register


@register("BatchNorm")
class BatchNorm(Layer):
    """Batch normalisation. Its blobs are decaying sums of means, unbiased variances and ones."""

    top_is_scratch = takes_bfloat16 = True

    def configure(self) -> None:
        self.settings = settings = self.param.batch_norm_param
        if settings.eps < 0 or not 0 <= settings.moving_average_fraction <= 1:
            raise self.error("needs an eps of at least 0, and a moving_average_fraction of 0 to 1.")

    @property
    def uses_sums(self) -> bool:
        given = self.settings.HasField("use_global_stats")
        return self.settings.use_global_stats if given else not self.training

    def setup(self, bottoms: Sequence[Shape]) -> None:
        self._channels = bottoms[0][1] if len(bottoms[0]) > 1 else 1
        for size in (self._channels, self._channels, 1):
            self.add_blob((size,), statistic=True)

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        if len(bottoms[0]) > 1 and bottoms[0][1] != self._channels:
            raise self.error(f"was set up for {self._channels} channels, but got {bottoms[0][1]}.")
        return [bottoms[0]]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        if bottoms[0].dim() < 2:
            return [self.normalize(bottoms[0].reshape(-1, 1)).reshape(bottoms[0].shape)]
        return [self.normalize(bottoms[0])]

    def normalize(
        self, bottom: Tensor, scale: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        means, variances, count = (blob.data for blob in self.blobs)
        eps = self.settings.eps
        if self.uses_sums:
            factor = torch.where(count == 0, 0, 1 / count)
            mean, variance = means * factor, variances * factor
            if self.context.tracing:  # ONNX knows only this form.
                return torch.batch_norm(bottom, scale, bias, mean, variance, False, 0, eps, False)
            return torch.native_batch_norm(bottom, scale, bias, mean, variance, False, 0, eps)[0]
        # With a momentum of 1, torch leaves this batch's mean and unbiased variance here.
        mean, variance = torch.zeros_like(means), torch.zeros_like(means)
        top = torch.native_batch_norm(bottom, scale, bias, mean, variance, True, 1, eps)[0]
        fraction = self.settings.moving_average_fraction
        torch.add(mean, means, alpha=fraction, out=means)
        variances.mul_(fraction)
        if bottom.numel() > self._channels:
            variances.add_(variance)
        count.mul_(fraction).add_(1)
        return top

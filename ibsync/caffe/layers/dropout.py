"""The Dropout layer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ibsync.caffe.layers.base import Layer, register


@register("Dropout")
class Dropout(Layer):
    """Zeroes values at random when training, and scales the others up so that the mean stays."""

    def configure(self) -> None:
        self._ratio = self.param.dropout_param.dropout_ratio
        if not 0 <= self._ratio < 1:
            raise self.error(
                f"has dropout_ratio {self._ratio:g}. It is the share of values to drop: at least "
                "0 and below 1."
            )

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        x = bottoms[0]
        if not self.training or self._ratio == 0:
            return [x]
        if self.context.tracing:
            return [torch.dropout(x, self._ratio, train=True)]
        # The mask is drawn in x's own memory order, so that the product is one straight pass.
        mask = torch.empty_like(x, requires_grad=False)
        flat = mask.as_strided((mask.numel(),), (1,))
        if x.device.type == "cpu" and x.dtype == torch.float32:
            self.rng().random(dtype=np.float32, out=flat.numpy())  # Faster than torch's generator.
        else:
            flat.uniform_(generator=self.generator())
        return [x * mask.ge_(self._ratio).mul_(1 / (1 - self._ratio))]

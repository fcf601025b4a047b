"""LSTM, RNN and LSTMUnit. Sequences are steps x streams x features."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from ibsync.caffe.layers.base import Blob, Layer, Shape, format_shape, register


class Recurrent(Layer):
    """The base of LSTM and RNN.

    The bottoms are the sequence, flags that are 0 where a stream starts anew, optionally an input
    that is the same at every step, and with `expose_hidden` the first states. Otherwise each batch
    starts from the states in which the last one ended. No gradient passes through either.
    """

    state_names: tuple[str, ...]
    gates: int

    def configure(self) -> None:
        self.settings = self.param.recurrent_param
        if not self.settings.num_output:
            raise self.error("needs recurrent_param { num_output: ... } of at least 1.")
        exposed = len(self.state_names) * self.settings.expose_hidden
        self.bottom_count = (2 + exposed, 3 + exposed)
        self.top_count = (1 + exposed, 1 + exposed)
        self._has_static = len(self.param.bottom) == 3 + exposed

    def add_weights(self, outputs: int, inputs: int) -> Blob:
        return self.add_blob((outputs, inputs), self.settings.weight_filler)

    def setup(self, bottoms: Sequence[Shape]) -> None:
        width = self.gates * self.settings.num_output
        self._from_input = self.add_weights(width, math.prod(bottoms[0][2:]))
        self._bias = self.add_blob((width,), self.settings.bias_filler)
        if self._has_static:
            self._from_static = self.add_weights(width, math.prod(bottoms[2][1:]))
        self._from_hidden = self.add_weights(width, self.settings.num_output)

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        x = bottoms[0]
        if len(x) < 2 or not x[0] or math.prod(x[2:]) != self._from_input.shape[1]:
            raise self.error(
                f"needs a first bottom of steps x streams x {self._from_input.shape[1]} features, "
                f"not of {format_shape(x)}."
            )
        state = (1, x[1], self.settings.num_output)
        # What each further bottom is for, its shape as this layer sees it, and the shape needed.
        needs = [("continuation flags", bottoms[1], x[:2])]
        if self._has_static:
            flattened = (*bottoms[2][:1], math.prod(bottoms[2][1:]))
            needs.append(("static input", flattened, (x[1], self._from_static.shape[1])))
        needs += [("first state", shape, state) for shape in bottoms[len(needs) + 1 :]]
        for name, (purpose, found, needed) in zip(self.param.bottom[1:], needs, strict=True):
            if found != needed:
                raise self.error(
                    f'needs "{name}", its {purpose}, to be {format_shape(needed)} for a sequence '
                    f"of {format_shape(x)}, but it is {format_shape(found)}."
                )
        return [(*x[:2], self.settings.num_output), *[state] * len(self.state_names)]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        x, flags = bottoms[0], bottoms[1].detach().unsqueeze(2)
        steps, streams = x.shape[:2]
        driven = linear(x.reshape(steps, streams, -1), self._from_input.data, self._bias.data)
        if self._has_static:
            driven = driven + linear(bottoms[2].reshape(streams, -1), self._from_static.data)

        states, hidden, recurrent = self._first_states(bottoms), [], self._from_hidden.data.T
        for drive, continues in zip(driven.unbind(), flags.unbind(), strict=True):
            total = torch.addmm(drive, states[0] * continues, recurrent)
            states = self.step(total, states, continues)
            hidden.append(states[0])

        last = [state.detach().unsqueeze(0) for state in states]
        if not self.settings.expose_hidden:
            self.state = dict(zip(self.state_names, last, strict=True))
        return [self.output(torch.stack(hidden)), *last]

    def _first_states(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        if self.settings.expose_hidden:
            return [state.detach()[0] for state in bottoms[-len(self.state_names) :]]
        zeros = bottoms[0].new_zeros(1, bottoms[0].shape[1], self.settings.num_output)
        kept = [self.state.get(name, zeros) for name in self.state_names]
        return [(state.to(zeros) if state.shape == zeros.shape else zeros)[0] for state in kept]

    def step(self, total: Tensor, states: list[Tensor], continues: Tensor) -> list[Tensor]:
        """Return the next states, the hidden one first, from the sum of all weighted inputs."""
        raise NotImplementedError

    def output(self, hidden: Tensor) -> Tensor:
        return hidden


@register("LSTM")
class LSTM(Recurrent):
    state_names = ("hidden", "cell")
    gates = 4

    def step(self, total: Tensor, states: list[Tensor], continues: Tensor) -> list[Tensor]:
        cell, hidden = _lstm_step(states[1], total, continues)
        return [hidden, cell]


@register("RNN")
class RNN(Recurrent):
    state_names = ("hidden",)
    gates = 1

    def setup(self, bottoms: Sequence[Shape]) -> None:
        super().setup(bottoms)
        size = self.settings.num_output
        self._to_output = self.add_weights(size, size)
        self._output_bias = self.add_blob((size,), self.settings.bias_filler)

    def step(self, total: Tensor, states: list[Tensor], continues: Tensor) -> list[Tensor]:
        return [total.tanh()]

    def output(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self._to_output.data, self._output_bias.data).tanh()


@register("LSTMUnit")
class LSTMUnit(Layer):
    """One step of an LSTM: from the cell, the gates' inputs and the flags, to cell and hidden."""

    bottom_count = (3, 3)
    top_count = (2, 2)

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        cell, gates, flags = bottoms
        if len(cell) != 3 or cell[0] != 1 or (gates, flags) != ((*cell[:2], 4 * cell[2]), cell[:2]):
            raise self.error(
                "needs bottoms of 1 x N x D, 1 x N x 4D and 1 x N, not of "
                f"{', '.join(map(format_shape, bottoms))}."
            )
        return [cell, cell]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        cell, gates, flags = bottoms
        return list(_lstm_step(cell, gates, flags.detach().unsqueeze(2)))


def _lstm_step(cell: Tensor, gates: Tensor, continues: Tensor) -> tuple[Tensor, Tensor]:
    """Caffe's order of gates is input, forget, output, candidate."""
    size = cell.shape[-1]
    switches, candidate = gates.split([3 * size, size], -1)
    admit, keep, emit = switches.sigmoid().chunk(3, -1)
    cell = torch.addcmul(admit * candidate.tanh(), keep, cell * continues)
    return cell, emit * cell.tanh()

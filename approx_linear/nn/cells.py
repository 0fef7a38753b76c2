"""One step of a recurrent network: its gates, which stay exact, and the layers for one step."""

from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from approx_linear.nn.composite import ApproxComposite, ApproxWeight

State: TypeAlias = tuple[Tensor, ...]
"""The hidden state, and then an LSTM's cell state."""


def advance(mode: str, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    """The next state, from the two products with their biases. `mode` is `RNNBase.mode`."""
    if mode == "GRU":
        (x_r, x_z, x_n), (h_r, h_z, h_n) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
        new = torch.addcmul(x_n, (x_r + h_r).sigmoid(), h_n).tanh()
        return (torch.addcmul(new, (x_z + h_z).sigmoid(), state[0].to(new.dtype) - new),)
    gates = from_input + from_hidden
    if mode == "LSTM":
        i, f, g, o = gates.chunk(4, -1)
        cell = torch.addcmul(f.sigmoid() * state[1].to(gates.dtype), i.sigmoid(), g.tanh())
        return o.sigmoid() * cell.tanh(), cell
    return (gates.relu() if mode == "RNN_RELU" else gates.tanh(),)


def initial_state(hx: Any, shapes: list[tuple[int, ...]], input: Tensor) -> State:
    """What the caller gave as `hx`, which must have these shapes, or else zeros."""
    if hx is None:
        return tuple(input.new_zeros(shape) for shape in shapes)
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    if [tuple(each.shape) for each in state] != shapes:
        found, expected = (
            " and ".join(str(list(s)) for s in each) for each in ([t.shape for t in state], shapes)
        )
        raise ValueError(f"hx has shape {found}; pass None, or a state of shape {expected}")
    return state


class _ApproxCell(ApproxComposite, nn.RNNCellBase):
    @staticmethod
    def _product_names(module: Any) -> list[str]:
        return ["ih", "hh"]

    def _init_approx(self) -> None:
        gates = 4 if isinstance(self, nn.LSTMCell) else 3 if isinstance(self, nn.GRUCell) else 1
        self.ih = ApproxWeight(self, "weight_ih", gates * self.hidden_size)
        self.hh = ApproxWeight(self, "weight_hh", gates * self.hidden_size)

    def _step(self, mode: str, input: Tensor, hx: Any) -> State:
        if input.dim() not in (1, 2):
            raise ValueError(
                f"the input has shape {list(input.shape)}; reshape it to [B, {self.input_size}], "
                "with or without B"
            )
        shape = (*input.shape[:-1], self.hidden_size)
        state = initial_state(hx, [shape] * (2 if mode == "LSTM" else 1), input)
        from_input = self.ih(input, self.weight_ih, self.bias_ih)
        return advance(mode, from_input, self.hh(state[0], self.weight_hh, self.bias_hh), state)


class ApproxRNNCell(_ApproxCell, nn.RNNCell):
    """An `nn.RNNCell` with `multiplier=` in its two products, `ih` and `hh`."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if self.nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity is {self.nonlinearity!r}; set it to 'tanh' or 'relu'")
        return self._step(f"RNN_{self.nonlinearity.upper()}", input, hx)[0]


class ApproxLSTMCell(_ApproxCell, nn.LSTMCell):
    """An `nn.LSTMCell` with `multiplier=` in its two products, `ih` and `hh`."""

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        hidden, cell = self._step("LSTM", input, hx)
        return hidden, cell


class ApproxGRUCell(_ApproxCell, nn.GRUCell):
    """An `nn.GRUCell` with `multiplier=` in its two products, `ih` and `hh`."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._step("GRU", input, hx)[0]

"""The recurrent layers, over padded and packed sequences."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from approx_linear.arithmetic import Operand
from approx_linear.functional.codes import with_codes
from approx_linear.functional.contraction import Contraction, scales_of
from approx_linear.nn.cells import State, advance, initial_state
from approx_linear.nn.composite import ApproxComposite, ApproxWeight
from approx_linear.nn.frozen import Held
from approx_linear.nn.intercept import unintercepted

_GATES = {"LSTM": 4, "GRU": 3}


class _Steps:
    """A product that runs once a step. Its weight is quantised, and its ranges move, only once."""

    def __init__(
        self, layer: ApproxWeight, weight: Tensor, bias: Tensor | None, key: Tensor
    ) -> None:
        self.layer, self.weight, self.bias = layer, weight, bias
        state, self.inputs = layer._approx, list[Tensor]()
        arithmetic = state.effective.arithmetic
        x_scales = layer._stored_scales(Contraction(key, weight), may_move=False)[0]
        in_float = any(observer.in_float for observer in layer._observers)
        self.ranges = layer.ranges if layer._moves_ranges() and not in_float else None
        if self.ranges is not None:
            x_scales = state.average.hold(self.ranges, key, arithmetic)[0]
        self.held = Held(x_scales)
        is_frozen = state.weight_codes is not None and state.weight_codes.source is weight
        if arithmetic.formats is not None and not is_frozen:
            format = arithmetic.formats[1]
            w = Operand(weight, format, *scales_of(weight, format, 1, "the weight"))
            _, _, scale, zero_point, codes = with_codes(w, arithmetic.effective_multiplier)
            assert scale is not None
            self.held = Held(x_scales, (scale, zero_point), codes)

    def __call__(self, input: Tensor) -> Tensor:
        if self.ranges is not None:
            self.inputs.append(input.detach())
        out: Tensor = self.layer(input, self.weight, self.bias, held=self.held)
        return out

    def finish(self) -> None:
        if self.ranges is not None:
            state = self.layer._approx
            state.average.follow(self.ranges, torch.cat(self.inputs), state.range_momentum)


class _ApproxRecurrent(ApproxComposite, nn.RNNBase):
    @staticmethod
    def _product_names(module: Any) -> list[str]:
        names = module._flat_weights_names
        return [name.removeprefix("weight_") for name in names if name.startswith("weight_")]

    def _init_approx(self) -> None:
        gates = _GATES.get(self.mode, 1) * self.hidden_size
        for name in self._product_names(self):
            rows = self.proj_size if name.startswith("hr") else gates
            self.add_module(name, ApproxWeight(self, f"weight_{name}", rows))

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        out, state = unintercepted(self._sequences, input, hx)
        return out, state if self.mode == "LSTM" else state[0]

    def _sequences(self, input: Tensor | PackedSequence, hx: Any) -> tuple[Any, State]:
        if isinstance(input, PackedSequence):
            sizes = input.batch_sizes.tolist()
            state = self._initial_state(hx, (sizes[0],), input.data)
            rows, state = self._stack(input.data, sizes, _permuted(state, input.sorted_indices))
            return PackedSequence(rows, *input[1:]), _permuted(state, input.unsorted_indices)

        is_batched = input.dim() == 3
        steps = input.transpose(0, 1) if is_batched and self.batch_first else input
        if input.dim() not in (2, 3) or steps.shape[0] == 0:
            form = "B, L" if self.batch_first else "L, B"
            raise ValueError(
                f"the input has shape {list(input.shape)}; reshape it to [{form}, "
                f"{self.input_size}], with or without B, and with at least one step"
            )
        state = self._initial_state(hx, tuple(steps.shape[1:-1]), input)
        if not is_batched:
            rows, state = self._stack(steps, [1] * len(steps), tuple(s.unsqueeze(1) for s in state))
            return rows, tuple(each.squeeze(1) for each in state)
        rows, state = self._stack(steps.flatten(0, 1), [steps.shape[1]] * len(steps), state)
        out = torch.unflatten(rows, 0, steps.shape[:2])
        return out.transpose(0, 1) if self.batch_first else out, state

    def _initial_state(self, hx: Any, batch: tuple[int, ...], input: Tensor) -> State:
        lead = (self.num_layers * (2 if self.bidirectional else 1), *batch)
        shapes = [(*lead, self.proj_size or self.hidden_size), (*lead, self.hidden_size)]
        return initial_state(hx, shapes if self.mode == "LSTM" else shapes[:1], input)

    def _stack(self, rows: Tensor, sizes: list[int], initial: State) -> tuple[Tensor, State]:
        """All layers. `rows` holds the steps one after the other, with so many rows each."""
        finals: list[State] = []
        for layer in range(self.num_layers):
            if layer > 0 and self.dropout != 0:
                rows = nn.functional.dropout(rows, self.dropout, self.training)
            outs = []
            for suffix in ("", "_reverse") if self.bidirectional else ("",):
                state = tuple(each[len(finals)] for each in initial)
                out, state = self._direction(f"l{layer}{suffix}", rows, sizes, state)
                outs.append(out)
                finals.append(state)
            rows = torch.cat(outs, dim=1) if self.bidirectional else outs[0]
        return rows, tuple(torch.stack(each) for each in zip(*finals, strict=True))

    def _direction(
        self, name: str, rows: Tensor, sizes: list[int], state: State
    ) -> tuple[Tensor, State]:
        """The sequences are sorted by length, so those that a step lacks are the last."""

        def product(kind: str) -> tuple[Any, Tensor, Tensor | None]:
            bias = getattr(self, f"bias_{kind}_{name}", None)
            return self._modules[f"{kind}_{name}"], getattr(self, f"weight_{kind}_{name}"), bias

        ih, weight, bias = product("ih")
        from_inputs = ih(rows, weight, bias).split(sizes)
        hh = _Steps(*product("hh"), key=rows)
        hr = _Steps(*product("hr"), key=rows) if self.proj_size else None
        order, outs = -1 if name.endswith("_reverse") else 1, []
        for from_input in from_inputs[::order]:
            count = from_input.shape[0]
            is_whole = count == state[0].shape[0]
            own = state if is_whole else tuple(each[:count] for each in state)
            new = advance(self.mode, from_input, hh(own[0]), own)
            new = new if hr is None else (hr(new[0]), new[1])
            outs.append(new[0])
            if not is_whole:
                pairs = zip(new, state, strict=True)
                new = tuple(torch.cat([now, old[count:].to(now.dtype)]) for now, old in pairs)
            state = new
        for steps in filter(None, (hh, hr)):
            steps.finish()
        return torch.cat(outs[::order]), state


def _permuted(state: State, order: Tensor | None) -> State:
    return state if order is None else tuple(each.index_select(1, order) for each in state)


class ApproxRNN(_ApproxRecurrent, nn.RNN):
    """An `nn.RNN` with `multiplier=` in its products with weights: `ih_l0`, `hh_l0` and so on."""


class ApproxLSTM(_ApproxRecurrent, nn.LSTM):
    """An `nn.LSTM` with `multiplier=` in its products with weights: `ih_l0`, `hh_l0` and so on."""


class ApproxGRU(_ApproxRecurrent, nn.GRU):
    """An `nn.GRU` with `multiplier=` in its products with weights: `ih_l0`, `hh_l0` and so on."""

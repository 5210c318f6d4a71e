"""Packed sequences whose lengths come from the data.

A recurrent layer runs on the padded form, as a dense layer for each direction. The packed form is in the graph only if
the model reads it, so most such models need no size from the data.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.utils import rnn

from torchkiln._torch_internals import assert_async, assume, is_fake
from torchkiln.capture.patching import replaced

_ONLY_IF_READ = "kiln_only_if_read"


@contextlib.contextmanager
def _only_if_read() -> Iterator[None]:
    mode: Any = get_proxy_mode()
    last = next(iter(reversed(mode.tracer.graph.nodes)))
    yield
    for node in reversed(mode.tracer.graph.nodes):
        if node is last:
            break
        node.meta[_ONLY_IF_READ] = True


def drop_unread(program: Any) -> None:
    for module in program.graph_module.modules():
        for node in reversed(module.graph.nodes):
            if _ONLY_IF_READ in node.meta and not node.users:
                module.graph.erase_node(node)


class _Lengths:
    """Of a batch that is sorted from the longest, and padded to `steps` along its first axis."""

    def __init__(self, lengths: Tensor, steps: Any) -> None:
        self.lengths, self._steps = lengths, torch.arange(steps)[:, None]
        self.mask = self._steps < lengths

    def masked(self, x: Tensor, filler: float = 0) -> Tensor:
        return x.masked_fill(~self.mask.reshape(*self.mask.shape, *[1] * (x.dim() - 2)), filler)

    def at(self, x: Tensor, steps: Tensor) -> Tensor:
        """Each sample at its own steps."""
        rows = steps * x.shape[1] + torch.arange(x.shape[1])
        return x.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)

    def reversed(self, x: Tensor) -> Tensor:
        return self.at(x, torch.where(self.mask, self.lengths - 1 - self._steps, self._steps))


def _last_memory(x: Tensor, y: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], lengths: _Lengths) -> Tensor:
    """An LSTM gives its memory only after the padding. With the hidden states known, it is a sum over the steps."""
    biases = weights[2:4] if len(weights) >= 4 else (None, None)
    earlier = torch.cat([state[0], y]).narrow(0, 0, y.shape[0])
    enters, stays, fresh, _ = (F.linear(x, weights[0], biases[0]) + F.linear(earlier, weights[1], biases[1])).chunk(
        4, 2
    )
    decay = lengths.masked(F.logsigmoid(stays.float()))
    later = decay.flip(0).cumsum(0).flip(0) - decay
    added = (lengths.masked(enters.sigmoid() * fresh.tanh()) * later.exp()).sum(0)
    return (state[1][0] * decay.sum(0).exp() + added).to(y.dtype)


class _Packings:
    """Of one trace. Tensors go by identity."""

    def __init__(self) -> None:
        self._lengths: dict[int, tuple[Tensor, _Lengths]] = {}
        self._padded: dict[tuple[int, int], tuple[Tensor, _Lengths, Tensor]] = {}

    def _packed(self, padded: Tensor, lengths: _Lengths, total: Any) -> Tensor:
        with _only_if_read():
            rows = torch.nonzero_static(lengths.mask.flatten(), size=total)
            data = padded.flatten(0, 1).index_select(0, rows.squeeze(1))
        self._padded[id(data), data._version] = data, lengths, padded
        return data

    def _unpacked(self, sequence: rnn.PackedSequence) -> tuple[Tensor, _Lengths]:
        data, sizes = sequence.data, sequence.batch_sizes
        if id(sizes) not in self._lengths:  # it came packed
            batch = sizes[0].item() if sequence.sorted_indices is None else sequence.sorted_indices.shape[0]
            assume(batch >= 1)
            self._lengths[id(sizes)] = sizes, _Lengths((torch.arange(batch) < sizes[:, None]).sum(0), sizes.shape[0])
        lengths = self._lengths[id(sizes)][1]
        if (known := self._padded.get((id(data), data._version))) and known[1] is lengths:
            return known[2], lengths
        rows = lengths.mask.flatten().cumsum(0) - 1
        return lengths.masked(data.index_select(0, rows).unflatten(0, lengths.mask.shape)), lengths

    def pack(self, input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> Any:
        x = input.transpose(0, 1) if batch_first else input
        lengths, order = (lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)).long().clone(), None
        assume(lengths.shape[0] == x.shape[1])
        assert_async(((lengths > 0) & (lengths <= x.shape[0])).all(), "A length is below 1, or beyond its sequence")
        if enforce_sorted:
            before = lengths.index_select(0, (torch.arange(x.shape[1]) - 1).clamp(min=0))
            assert_async((lengths <= before).all(), "The lengths must be sorted from the longest, by enforce_sorted")
        else:
            lengths, order = torch.sort(lengths, descending=True, stable=True)
            x = x.index_select(1, order)
        layout, longest, total = _Lengths(lengths, x.shape[0]), lengths.max().item(), lengths.sum().item()
        for truth in (longest >= 1, longest <= x.shape[0], total >= 1):
            assume(truth)
        with _only_if_read():
            sizes = layout.mask.sum(1).narrow(0, 0, longest)
        self._lengths[id(sizes)] = sizes, layout
        return rnn.PackedSequence(self._packed(layout.masked(x), layout, total), sizes, order)

    def pad(
        self, sequence: Any, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
    ) -> tuple[Tensor, Tensor]:
        padded, layout = self._unpacked(sequence)
        y, lengths = layout.masked(padded, padding_value), layout.lengths.clone()
        if total_length is None:
            y = y.narrow(0, 0, sequence.batch_sizes.shape[0])
        elif not statically_known_true(total_length == y.shape[0]):
            assume(sequence.batch_sizes.shape[0] <= total_length)
            y = torch.cat([y, y.new_full((total_length, *y.shape[1:]), padding_value)]).narrow(0, 0, total_length)
        y = y.transpose(0, 1) if batch_first else y
        if sequence.unsorted_indices is None:
            return y, lengths
        order = sequence.unsorted_indices
        return y.index_select(0 if batch_first else 1, order), lengths.index_select(0, order)

    def run(self, module: Any, sequence: rnn.PackedSequence, initial: Any) -> Any:
        module._update_flat_weights()
        x, lengths = self._unpacked(sequence)
        directions, is_lstm = 1 + module.bidirectional, module.mode == "LSTM"
        count = module.num_layers * directions
        if initial is None:
            widths = [module.proj_size or module.hidden_size, module.hidden_size][: 1 + is_lstm]
            states = [x.new_zeros(count, x.shape[1], width) for width in widths]
        else:
            initial = module.permute_hidden(initial, sequence.sorted_indices)
            states = list(initial) if is_lstm else [initial]
        each, layer, last = len(module._flat_weights) // count, getattr(torch, module.mode.lower()), []
        for depth in range(module.num_layers):
            x, outputs = F.dropout(x, module.dropout, module.training) if depth else x, []
            for index in range(depth * directions, (depth + 1) * directions):
                ordered: Any = lengths.reversed if index % directions else lambda x: x
                given, state = ordered(x), [stack[index, None] for stack in states]
                weights = module._flat_weights[index * each : (index + 1) * each]
                y = layer(given, state if is_lstm else state[0], weights, module.bias, 1, 0.0, True, False, False)[0]
                memory = [_last_memory(given, y, state, weights, lengths)] if is_lstm else []
                last.append([lengths.at(y, lengths.lengths - 1), *memory])
                outputs.append(ordered(y))
            x = lengths.masked(torch.cat(outputs, 2))
        final = [torch.stack(parts) for parts in zip(*last, strict=True)]
        results = rnn.PackedSequence(self._packed(x, lengths, sequence.data.shape[0]), *sequence[1:])
        return results, module.permute_hidden(tuple(final) if is_lstm else final[0], sequence.unsorted_indices)

    def taking_packed(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def forward(module: Any, input: Any, hx: Any = None) -> Any:
            is_traced = isinstance(input, rnn.PackedSequence) and is_fake(input.data)
            return self.run(module, input, hx) if is_traced else original(module, input, hx)

        return forward


@contextlib.contextmanager
def packed_sequences() -> Iterator[None]:
    packings = _Packings()
    with contextlib.ExitStack() as undo:
        undo.enter_context(replaced(rnn.pack_padded_sequence, packings.pack))
        undo.enter_context(replaced(rnn.pad_packed_sequence, packings.pad))
        for kind in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN):
            undo.enter_context(mock.patch.object(kind, "forward", packings.taking_packed(kind.forward)))
        yield

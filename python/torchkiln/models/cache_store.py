"""A `transformers` model's cache as buffers, which become the program's state.

All rows share one KV cache. Each token lies in a cell, and a mask shows each row its own cells, so a batch takes no
more memory than its tokens and beams copy nothing. Recurrent state has a slot for each row.
"""

from typing import Any

import torch

from torchkiln._torch_internals import assert_async
from torchkiln.models.cache_layers import Layout, cache_over, recurrent_states, tensors_like

# As `position`, it tells `decode` to go by the last `arrange`.
ARRANGED = -(2**31)


class CacheStore(torch.nn.Module):
    """`layers` are those of the model's own cache. With one row it holds only one text, from its first cell on."""

    def __init__(self, layers: Any, length: int, cells: int, rows: int, thresholds: list[int]) -> None:
        super().__init__()
        self.length, self.rows = length, rows
        self.kinds = [type(layer) for layer in layers]
        self.thresholds = [threshold for threshold in thresholds if threshold < length]
        # The token in each cell while they hold one text, or -1.
        self.register_buffer("tokens", torch.full((cells,), -1), persistent=False)
        tensors = tensors_like(layers, cells, rows)
        self.is_recurrent = any(not name.startswith(("keys", "values")) for name in tensors)
        if rows > 1:
            tensors |= {name: torch.zeros(cells, dtype=torch.int64) for name in ("cells", "positions")}
            tensors |= {"visible": torch.zeros(rows, cells, dtype=torch.bool), "is_one_text": torch.tensor(False)}
            tensors |= {"slots": torch.zeros(rows, 2, dtype=torch.int64)}
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    def clear(self) -> None:
        for tensor in self.buffers():
            tensor.fill_(-1 if tensor is self.tokens else 0)

    def arrange(self, cells: Any, positions: Any, visible: Any, slots: Any, is_one_text: Any) -> None:
        rows = torch.arange(visible.shape[0])
        self.cells.index_copy_(0, torch.arange(cells.shape[0]), cells)
        self.positions.copy_(positions)
        self.visible.index_copy_(0, rows, visible)
        self.slots.index_copy_(0, rows, slots)
        self.is_one_text.copy_(is_one_text)

    def _check_text(self, position: Any, input_ids: Any, is_exempt: Any) -> None:
        def check(holds: Any, complaint: str) -> None:
            assert_async(holds | is_exempt, complaint)

        end, count = position + input_ids.shape[1], (self.tokens >= 0).sum()
        check(torch.arange(input_ids.shape[0]).sum() == 0, "Several rows need arrange() first")
        check(
            end <= self.length,
            f"The cache is full at its limit of {self.length} tokens. "
            "Compile with a larger cache_length, or start again",
        )
        check((position >= 0) & (position <= count), "The position must be from 0 to the number of tokens in the cache")
        if self.is_recurrent:
            check(
                (position == 0) | (position == count),
                "Recurrent state cannot go back, so the position must be 0 or the number of tokens in the cache",
            )
        for threshold in self.thresholds:
            check(
                (position == 0) | ((end > threshold) == (self.tokens[threshold] >= 0)),
                f"LongRoPE encodes every position anew past {threshold} tokens, so cross that length from position 0",
            )

    def open(self, input_ids: Any, position: Any) -> tuple[Any, Layout]:
        """Forgets what the tokens replace, and gives a cache that the model will write them to."""
        batch, length = input_ids.shape
        every_cell, order, rows = (torch.arange(size) for size in (len(self.tokens), batch * length, batch))
        is_arranged = position == ARRANGED if self.rows > 1 else torch.tensor(False)
        self._check_text(position, input_ids, is_arranged)
        cells, kept, record = position + order, position, input_ids.flatten()
        layout = Layout(cells, position, torch.zeros(1, 2, dtype=torch.int64))
        if self.rows > 1:
            cells = torch.where(is_arranged, self.cells.index_select(0, order), cells)
            positions = torch.where(is_arranged, self.positions, every_cell)
            queries = positions.index_select(0, cells).view(batch, length)
            visible = self.visible.index_select(0, rows) | ~is_arranged
            slots = self.slots.index_select(0, rows) * is_arranged
            layout = Layout(cells, queries[0, 0], slots, queries, positions, visible)
            is_recorded = self.is_one_text | ~is_arranged
            kept, record = cells[0] * is_recorded, torch.where(is_recorded, record, -1)
        self.tokens.masked_fill_(every_cell >= kept, -1)
        self.tokens.index_copy_(0, cells, record)
        return cache_over(self.kinds, dict(self.named_buffers()), layout), layout

    def close(self, cache: Any, layout: Layout) -> None:
        """Keeps the recurrent state that the model has left in the cache."""
        for name, state in recurrent_states(cache.layers).items():
            getattr(self, name).index_copy_(0, layout.slots[:, 1], state)

"""The recurrences of state-space and linear-attention layers as scans, whose graphs do not grow with the length.

Each takes the arguments of the `transformers` function that it stands in for.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchkiln._torch_internals import is_fake, scan_op


def _scan(step: Callable[..., Any], state: Tensor, sequences: Sequence[Tensor], *shared: Tensor) -> tuple[Any, Any]:
    """Along axis 1. `step` takes the state, a slice of each sequence and `shared`; it gives state and result."""
    if is_fake(sequences[0]):
        state, results = scan_op(step, [state], [each.transpose(0, 1) for each in sequences], shared)
        return state, results.transpose(0, 1)
    results = []
    for index in range(sequences[0].shape[1]):
        state, result = step(state, *(each[:, index] for each in sequences), *shared)
        results.append(result)
    return state, torch.stack(results, 1)


def _selective_step(state: Tensor, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor) -> list[Tensor]:
    state = state * torch.exp(dt * a) + dt * b * x
    return [state, (state * c).sum(-1)]


def _selective_scan(module: Any, cache: Any, a: Tensor, x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> Any:
    state = None if cache is None else cache.get_recurrent_state(module.layer_idx)
    if state is None:
        state = x.new_zeros(x.shape[0], *x.shape[2:], b.shape[-1], dtype=torch.float32)
    sequences = [each.float() for each in (x[..., None], dt, b.unsqueeze(-2), c.unsqueeze(-2))]
    state, y = _scan(_selective_step, state.float(), sequences, a)
    if cache is not None:
        cache.update_recurrent_state(state, module.layer_idx)
    return y


def mamba(module: Any, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, gate: Tensor, cache: Any, **_: Any) -> Any:
    x, dt, bias = x.transpose(1, 2), dt.transpose(1, 2), module.dt_proj.bias
    dt = F.softplus(dt if bias is None else dt + bias)
    y = _selective_scan(module, cache, -module.A_log.float().exp(), x, dt[..., None], b, c)
    return ((y + x * module.D) * F.silu(gate.transpose(1, 2))).transpose(1, 2)


def mamba2(module: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: Any, **_: Any) -> Any:
    x, repeats = x.unflatten(2, (module.num_heads, module.head_dim)), module.num_heads // module.n_groups
    b, c = (each.unflatten(2, (module.n_groups, -1)).repeat_interleave(repeats, 2) for each in (b, c))
    dt = F.softplus(dt + module.dt_bias).clamp(*module.time_step_limit)
    y = _selective_scan(module, cache, -module.A_log.float().exp()[:, None, None], x, dt[..., None, None], b, c)
    return (y + x * module.D[:, None]).flatten(2)


def _delta_step(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, scale: Tensor
) -> list[Tensor]:
    state = state * decay
    state = state + key * ((value - (state * key).sum(-2)) * beta).unsqueeze(-2)
    return [state, (state * query).sum(-2) * scale]


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Any, Any]:
    def per_head(x: Tensor) -> Tensor:
        x = x.float()
        x = x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) if use_qk_l2norm_in_kernel else x
        return x.repeat_interleave(value.shape[2] // x.shape[2], 2)[..., None]

    depth = key.shape[-1]
    if initial_state is None:
        initial_state = value.new_zeros(value.shape[0], value.shape[2], depth, value.shape[3])
    gates = g.float().exp()[..., None, None], beta.float()[..., None]
    sequences = per_head(query), per_head(key), value.float(), *gates
    state, y = _scan(_delta_step, initial_state.float(), sequences, torch.full((), depth**-0.5))
    return y.to(query.dtype), state if output_final_state else None

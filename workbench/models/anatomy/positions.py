"""How attention learns where tokens are: by rotating queries and keys, or from the distance between them.

A distance is the key's column minus the query's. A table by distance has 2 × reach + 1 entries, and its ends hold for
every distance beyond them.
"""

from typing import Any

import torch
from torch import Tensor

from workbench.errors import Unsupported
from workbench.runtime.ops import Rotary

_MPNET_REACH = 128  # fixed in its code


def rotary_of(module: Any, layer_type: str) -> Rotary:
    """Some modules hold frequencies for each type of layer. longrope's are read as they are for short inputs."""
    prefix = "" if hasattr(module, "inv_freq") else f"{layer_type}_"
    name = "original_inv_freq" if module.rope_type == "longrope" else "inv_freq"
    return Rotary(getattr(module, prefix + name), scale=float(getattr(module, f"{prefix}attention_scaling")))


def distance_bias(module: Any) -> Tensor:
    """(heads, 2 × reach + 1), from the module's own square of biases."""
    if hasattr(module, "compute_bias"):
        reach = module.relative_attention_max_distance
        square = module.compute_bias(reach + 1, reach + 1)[0]
    else:
        square = module.compute_position_bias(module.relative_attention_bias.weight.new_empty(1, _MPNET_REACH + 1))[0]
    return torch.cat([square[:, -1, :-1], square[:, 0]], dim=1).detach()


def embedding_buckets(encoder: Any) -> Tensor:
    """By distance, the row of DeBERTa's relative embeddings. Distance 0 has the middle one."""
    table, reach = encoder.rel_embeddings.weight, 2 * encoder.max_relative_positions
    ahead = encoder.get_rel_pos(table.new_empty(reach + 1, 0), table.new_empty(1, 0))[0, 0]
    rows = (torch.cat([-ahead[1:].flip(0), ahead]) + len(table) // 2).clamp(0, len(table) - 1)
    if rows[0] != len(table) - 1 or rows[-1] != 0:
        raise Unsupported(f"With {encoder.position_buckets} position_buckets, distances past {reach} are not covered.")
    spare = min(int((rows == rows[0]).sum()), int((rows == 0).sum())) - 1
    return rows[spare : len(rows) - spare]


def projection_buckets(decoder: Any) -> Tensor:
    """ProphetNet's bucket for a key that is 0, 1, 2 … tokens behind the query. The last holds from there on."""
    buckets = decoder.compute_buffered_relative_buckets(torch.empty(1, decoder.max_target_positions - 1))[0]
    return buckets[0, : decoder.relative_max_distance + 2, 0].long()

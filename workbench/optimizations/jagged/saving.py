"""A converted model as the operator list that a folder ships, and the model again from that list.

The folder holds each large matrix once, in the list, and as it was rounded. The checkpoint beside it has the rest.
"""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from workbench.errors import Unsupported
from workbench.models.anatomy import ANATOMY
from workbench.models.anatomy.lowering import decoder_of, encoder_of
from workbench.models.copies import shared_copy
from workbench.optimizations.jagged.native import NativeEngine, as_array
from workbench.optimizations.packed.conversion import fast_paths
from workbench.runtime.kernels.steps import Arena
from workbench.runtime.native import heads, layout, stack
from workbench.runtime.native.generator import load_lists
from workbench.runtime.ops import Embedding, Linear, OperatorList, Screen, of_kind, storage
from workbench.runtime.ops.panels import Panels
from workbench.saved import stable
from workbench.tasks import Task, task_of


def operators_of(model: PreTrainedModel) -> OperatorList | None:
    """With the very weights that its layers run on. None unless our kernels can run the whole model."""
    return encoder_operators(model) if _is_described(model.config, task_of(model)) else None


def encoder_operators(model: PreTrainedModel) -> OperatorList | None:
    """Those of its first stack, with any head that follows it. None unless our kernels can run them."""
    if not isinstance(engine := fast_paths(model)[0].engine(), NativeEngine):
        return None
    try:
        whole = encoder_of(model)
    except Unsupported:  # its class has another head than the row's, as DeiT's with a teacher does
        return None
    if whole.has_front:
        head = tuple(op.with_arrays(as_array) for op in whole.head)
        return replace(engine.weights, head=head) if engine.runs_front and not heads.HEADS.lacks(head) else None
    whole = replace(whole, layers=whole.layers[:1], head=whole.head if task_of(model).has_head else ())
    if stack.unsupported_reason(whole) or heads.HEADS.lacks(whole.head):
        return None
    ends = layout.packed(whole, Arena(), as_array)
    embeddings = engine.weights.embeddings if engine.looks_up_words else ends.embeddings
    return replace(ends, embeddings=embeddings, layers=engine.weights.layers)


def _is_described(config: PreTrainedConfig, task: Task) -> bool:
    """Whether its anatomy row says all that it computes, from its input to the task's outputs, in one pass."""
    if not (anatomy := ANATOMY.get(config.model_type)) or task.generates or config.is_encoder_decoder:
        return False
    has_head = not task.has_head or anatomy.head(task.name, config)
    paths = anatomy.stacks[-1].given(config)
    return bool((anatomy.encoder or anatomy.embeds) and (paths.token_embeddings or paths.has_front) and has_head)


def without_matrices(model: PreTrainedModel) -> PreTrainedModel:
    """A copy that lacks the weights which `restore` takes from the list. It can be saved, but not run."""
    copy = shared_copy(model)
    held = {weight.untyped_storage()._cdata for own in _own_lists(copy) for weight in _matrices(own)}
    for module in copy.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.untyped_storage()._cdata in held:
                module.register_parameter(name, None)
    return copy


def restore(model: PreTrainedModel, folder: Path) -> dict[str, OperatorList]:
    """Write the matrices of the folder's lists into the model, with their rounding. Gives each by its stack's root."""
    if not (folder / storage.RECORDS).is_file():
        return {}
    anatomy, lists = ANATOMY[model.config.model_type], list(filter(None, load_lists(folder)))
    words = of_kind(Embedding, lists[0])[0].tokens if lists[0].find(Screen) else None
    if words is not None and words.parts[0] is not of_kind(Linear, lists[0].head)[0].weight.parts[0]:
        output = model.get_output_embeddings()  # transformers ties by the config where a checkpoint has neither matrix
        output.weight = nn.Parameter(torch.empty_like(output.weight), output.weight.requires_grad)
    with torch.no_grad():
        for own, saved in zip(_own_lists(model), lists, strict=True):
            for weight, matrix in zip(_matrices(own), _saved_matrices(saved, words), strict=True):
                weight.copy_(torch.from_numpy(matrix[:, : weight.shape[1]]))  # the table's rows are padded
    sites = (anatomy.decoder, anatomy.encoder) if words is not None else anatomy.stacks
    return {site.root: saved for site, saved in zip(sites, lists, strict=False) if site}


def _own_lists(model: PreTrainedModel) -> list[OperatorList]:
    """As `load_lists` orders them, with no head but a generator's."""
    if not task_of(model).generates:
        return [replace(encoder_of(model), head=())]
    return [decoder_of(model), *([encoder_of(model)] if model.config.is_encoder_decoder else [])]


def _matrices(own: OperatorList) -> list[Tensor]:
    layers = chain(own.memory, *dict.fromkeys(own.layers), own.head)
    return [*(op.tokens for op in of_kind(Embedding, own)), *(op.weight for op in of_kind(Linear, layers))]


def _saved_matrices(saved: OperatorList, decoder_words: Panels | None) -> Iterator[np.ndarray]:
    for words in of_kind(Embedding, saved):
        table: Any = decoder_words if words.tokens is None else words.tokens
        if isinstance(table, Panels):
            yield table.matrix()
        else:
            yield table if words.row_scales is None else table * words.row_scales[:, None]
    for section in (saved.memory, *dict.fromkeys(saved.layers), () if decoder_words is None else saved.head):
        yield from layout.matrices(section, layout.Heads(saved))


@stable
class RoundedWeights:
    """Those that a folder held. Rounding the restored model again would not give the same bits, so they are kept."""

    def __init__(self, weights: OperatorList, root: nn.Module) -> None:
        """They stand for `root` as long as its weights stay as they are now."""
        self.__setstate__((_checksum(root), *storage.flattened(weights)))

    def __getstate__(self) -> tuple[int, str, dict[str, np.ndarray]]:
        return self._checksum, *storage.flattened(self.weights)

    def __setstate__(self, state: tuple[int, str, dict[str, np.ndarray]]) -> None:
        (self._checksum, records, arrays), arena = state, Arena()
        self.weights = storage.rebuilt(records, {name: arena.copy(array) for name, array in arrays.items()})

    def __deepcopy__(self, memo: Any) -> "RoundedWeights":
        return self

    def stand_for(self, root: nn.Module) -> bool:
        return _checksum(root) == self._checksum


def _checksum(root: nn.Module) -> int:
    checksum = 0
    for weight in chain(root.parameters(), root.buffers()):
        checksum = zlib.crc32(as_array(weight.contiguous()).data, checksum)
    return checksum

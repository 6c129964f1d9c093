"""What a converted model's task head needs to know about the padding that was dropped."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from workbench.kernels import products
from workbench.models.tasks import CLASSIFY, CONTINUE, FILL_MASK, RANK, task_of
from workbench.optimizations.override import OUTER, Call, Outer, Override
from workbench.optimizations.packing import PLACE, gather, host, unpack

_IGNORED_LABEL = -100


class TaskForward(Override):
    """The whole model's `forward`. It tells the fast path if a loss, or the logits to keep, will read padding."""

    def __init__(self, module: PreTrainedModel) -> None:
        super().__init__(module)
        task = task_of(module)
        self._predicts_next = task is CONTINUE
        self._scores_last = task in (CLASSIFY, RANK) and hasattr(module, "score")  # as decoders' classifiers do
        if task in (FILL_MASK, CONTINUE):
            head: set[Any] = {part for part in module.modules() if type(part) is nn.Linear}
            for part in head - set(module.base_model.modules()):
                part.forward = VocabularyForward(part)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        token = OUTER.set(Outer(partial(self._objection, self.by_name(args, kwargs))))
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            OUTER.reset(token)

    def _objection(self, call: Call, real: np.ndarray) -> str | None:
        labels, kept = call.get("labels"), call.get("logits_to_keep")
        if self._scores_last and not real[np.arange(len(real)), self._last_places(call, real.shape)].all():
            return "the head reads each row's last token that is not pad_token_id, and that is masked"
        if call.get("start_positions") is not None:
            return "the loss is taken over every position"
        if isinstance(labels, Tensor) and labels.shape == real.shape:
            counted = host(labels != _IGNORED_LABEL)
            if (counted[:, 1:] & ~real[:, :-1] if self._predicts_next else counted & ~real).any():
                return "the loss counts padded positions"
        if isinstance(kept, int) and kept and not real[:, -kept:].all():
            return "the last position of a row is padding, and its logits were asked for"
        return None

    def _last_places(self, call: Call, shape: tuple[int, ...]) -> np.ndarray:
        ids, padding_id = call.get("input_ids"), getattr(self.module.config, "pad_token_id", None)
        counted = np.ones(shape, bool) if ids is None or padding_id is None else host(ids) != padding_id
        return (counted * np.arange(shape[1])).argmax(axis=1)


class VocabularyForward(Override):
    """A product in a language model's head, which can cost as much as three layers, so it skips the padding too."""

    def __call__(self, x: Tensor) -> Tensor:
        outer = None if torch.compiler.is_compiling() else OUTER.get()
        packing = outer and outer.packing
        if not packing or tuple(x.shape)[:-1] != packing.shape or torch.is_grad_enabled():
            return self.__wrapped__(x)
        if not packing.has_padding:
            return products.linear(x, self.module.weight, self.module.bias)
        places = torch.from_numpy(packing.table[PLACE]).to(x.device)
        return unpack(products.linear(gather(x, places), self.module.weight, self.module.bias), places, packing.shape)

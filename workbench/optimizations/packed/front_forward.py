"""The fast path of a stack that takes images or audio."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPooling, Wav2Vec2BaseModelOutput

from workbench.errors import BadArgument
from workbench.models.anatomy import StackPaths
from workbench.models.anatomy.parts import pooler_of
from workbench.optimizations.packed.forwards import Hooks, LayeredForward
from workbench.optimizations.packed.override import HEAD_CONTEXT, Call, Reads
from workbench.runtime.ops import HIDDEN, NORMED
from workbench.saved import stable

_FOLLOWED = ("return_dict", "use_cache", "attention_mask")


@stable
class FrontForward(LayeredForward):
    """On our CPU kernels, a plain call runs whole, front end and all, exactly as a saved folder runs it.

    In any other call, and on any other engine, the model's own code runs before and after the layers.
    """

    site: StackPaths

    def _new_engine(self) -> Any:
        self._inside = Hooks(module for module in self.module.modules() if module is not self.module)
        self._own = Hooks([self.module])
        return super()._new_engine()

    def _packed(self, call: Call) -> Any:
        if (inputs := self._plain_inputs(call)) is None:
            return super()._packed(call)
        self._check_call(call, call)
        engine, _ = self.engine_for_call(attention_mask=None, position_ids=None)
        if not engine.runs_front or self._inside.has_any_of_the_users():
            return super()._packed(call)
        head = HEAD_CONTEXT.get()
        first_only = bool(head and head.reads_first_only) and not self._own.has_any_of_the_users()
        try:
            encoded = engine.encode_arrays(inputs, first_only)
        except BadArgument:  # the model's own code says what is wrong with this shape
            return super()._packed(call)
        output = self._output(encoded, call[self.parameters[0]].shape[-1])
        return output if self._setting(call, "return_dict") else output.to_tuple()

    def _plain_inputs(self, call: Call) -> list[Tensor] | None:
        """Each row of the main input. It is None unless that is float32 on a CPU, and nothing more is asked for."""
        name, mask = self.parameters[0], call.get("attention_mask")
        given, others = call.get(name), (value for key, value in call.items() if key not in (name, *_FOLLOWED))
        if not (isinstance(given, Tensor) and given.is_cpu and given.dtype == torch.float32 and given.ndim):
            return None
        if self._setting(call, "output_hidden_states") or not all(value is None or value is False for value in others):
            return None
        if self.site.padding == "frames" and given.ndim != 2:
            return None
        if mask is None or self.site.ignores_mask:
            return list(given)
        if self.site.padding != "frames" or not isinstance(mask, Tensor) or mask.shape != given.shape:
            return None
        # The model takes the mask for a length. Its padding is seen by a group norm, and by some heads.
        is_unseen = self.config.feat_extract_norm == "layer" and self.reads is Reads.NONE
        rows = [wave[:length] for wave, length in zip(given, mask.sum(dim=1).long().tolist(), strict=True)]
        return rows if is_unseen or mask.all() else None

    def _output(self, encoded: list[dict[str, Tensor]], samples: int) -> Any:
        paths, hidden = self.site.given(self.config), [buffers[HIDDEN] for buffers in encoded]
        if paths.waveform:
            frames = int(self.module._get_feat_extract_output_lengths(samples))
            if not paths.waveform.returns_features:
                return BaseModelOutput(_padded(hidden, frames))
            features = _padded([buffers[NORMED] for buffers in encoded], frames)
            return Wav2Vec2BaseModelOutput(_padded(hidden, frames), features)
        states = torch.stack(hidden)
        if not paths.pooler:
            return BaseModelOutput(states)
        pooled = None
        for step in pooler_of(self.module, paths):
            pooled = step(states if pooled is None else pooled)
        return BaseModelOutputWithPooling(states, pooled)


def _padded(rows: list[Tensor], frames: int) -> Tensor:
    return torch.stack([F.pad(row, (0, 0, 0, frames - len(row))) for row in rows])

"""The fast path of a stack that takes images or audio."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from workbench.errors import BadArgument
from workbench.models.anatomy import StackPaths
from workbench.optimizations.packed.forwards import Hooks, LayeredForward
from workbench.optimizations.packed.override import Call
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
        return super()._new_engine()

    def _packed(self, call: Call) -> Any:
        if (inputs := self._plain_inputs(call)) is None:
            return super()._packed(call)
        self._check_call(call, call)
        engine, _ = self.engine_for_call(attention_mask=None, position_ids=None)
        if not engine.runs_front or self._inside.has_any_of_the_users():
            return super()._packed(call)
        try:
            encoded = engine.encode_arrays(inputs)
        except BadArgument:  # the model's own code says what is wrong with this shape
            return super()._packed(call)
        output = BaseModelOutput(last_hidden_state=torch.stack(encoded))
        return output if self._setting(call, "return_dict") else output.to_tuple()

    def _plain_inputs(self, call: Call) -> list[Tensor] | None:
        """Each row of the main input. It is None unless that is float32 on a CPU, and nothing more is asked for."""
        name, mask = self.parameters[0], call.get("attention_mask")
        given, others = call.get(name), (value for key, value in call.items() if key not in (name, *_FOLLOWED))
        if not (isinstance(given, Tensor) and given.is_cpu and given.dtype == torch.float32 and given.ndim):
            return None
        if self._setting(call, "output_hidden_states") or not all(value is None or value is False for value in others):
            return None
        return list(given) if mask is None or self.site.ignores_mask else None

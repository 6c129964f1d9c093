"""Layers on packed tokens, with no work spent on padding."""

from transformers import PreTrainedConfig, PreTrainedModel

from workbench.kernels.native import why_not_triton
from workbench.models.anatomy import ANATOMY, departure
from workbench.models.parts import Stack
from workbench.models.tasks import Task
from workbench.optimizations.base import Support
from workbench.optimizations.conversion import Conversion
from workbench.optimizations.engine import Engine
from workbench.optimizations.jagged import general


class Jagged(Conversion):
    name, verb = "jagged", "substitute"

    def support(self, config: PreTrainedConfig, task: Task) -> Support:
        kind, anatomy = config.model_type, ANATOMY.get(config.model_type)
        if task.takes == "images" or (anatomy and all(paths.padding == "none" for paths in anatomy.stacks)):
            return Support(False, f"{kind} has no padding to drop: all its inputs have one length.")
        if anatomy is None:
            return general.support(config, task)
        if reason := departure(config):
            return Support(False, reason)
        part = "the encoder " if config.is_encoder_decoder else "the prompt " if task.generates else ""
        unmasked = getattr(config, "feat_extract_norm", None) == "group"
        caveat = " This checkpoint's processor gives no mask, and so no padding to drop." if unmasked else ""
        return Support(True, f"Runs {part}on packed tokens, with no work spent on padding.{caveat}")

    def install(self, model: PreTrainedModel) -> None:
        if anatomy := ANATOMY.get(model.config.model_type):
            self.pack_stacks(model, [paths for paths in anatomy.stacks if paths.padding != "none"], make_engine)
        else:
            self.pack(model, general.site_of(model), general.GeneralEngine)


def make_engine(stack: Stack) -> Engine:
    if not why_not_triton(stack.layers[0].up.weight, stack.head_width):
        from workbench.optimizations.jagged.graphed import GraphedEngine

        return GraphedEngine(stack)
    return Engine(stack)


JAGGED = Jagged()

"""Encoder layers as PyTorch's fused layer, on nested tensors; and for other models, transformers' own SDPA."""

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from workbench.models.anatomy import ANATOMY, departure
from workbench.models.hub import quiet
from workbench.models.tasks import Task, class_name
from workbench.optimizations.base import Support
from workbench.optimizations.bettertransformer.fused import FusedEngine
from workbench.optimizations.conversion import SWITCH, Conversion, Switch

# Where the fused layer does not fit, Optimum changed the attention alone. The last four are their near kin.
SDPA_TYPES = (
    *(
        "bark",
        "blenderbot",
        "blip-2",
        "bloom",
        "codegen",
        "gpt2",
        "gpt_neo",
        "gpt_neox",
        "gptj",
        "opt",
        "pegasus",
        "t5",
    ),
    *("mt5", "llama", "qwen2", "qwen3"),
)


class BetterTransformer(Conversion):
    name, verb = "bettertransformer", "convert"

    def support(self, config: PreTrainedConfig, task: Task) -> Support:
        kind = config.model_type
        if kind in SDPA_TYPES:
            if not getattr(transformers, class_name(config) or "PreTrainedModel")._supports_sdpa:
                return Support(
                    False, f"The fused layer does not fit {kind}, and transformers has no SDPA attention for it."
                )
            return Support(True, _already(kind))
        if kind not in ANATOMY:
            return Support(False, f"{kind} is unverified: it is not among the types in docs/models.md.")
        paths = ANATOMY[kind].stacks[0]
        if paths.relative_bias or paths.window:
            term = "a relative-position bias" if paths.relative_bias else "a sliding window"
            return Support(
                False, f"{kind} has {term} in its attention, which the fused layer lacks. jagged supports it."
            )
        whose = "encoder layer" if config.is_encoder_decoder else "layer"
        reason = departure(config)
        return Support(not reason, reason or f"Runs each {whose} as PyTorch's fused layer, or fuses what it can.")

    def install(self, model: PreTrainedModel) -> None:
        kind, before = model.config.model_type, model.config._attn_implementation
        if kind not in SDPA_TYPES:
            self.pack_stacks(model, list(ANATOMY[kind].stacks), FusedEngine)
            return
        with quiet():
            model.set_attn_implementation("sdpa")
        changed = f"Selects SDPA attention in place of {before}. A baseline loaded by default already has it."
        setattr(model, SWITCH, Switch(before, _already(kind) if before == "sdpa" else changed))


def _already(kind: str) -> str:
    return f"For {kind} it selects SDPA attention, which the baseline already has, so expect no gain."


BETTERTRANSFORMER = BetterTransformer()

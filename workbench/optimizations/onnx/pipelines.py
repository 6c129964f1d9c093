"""What transformers' `pipeline()` asks of a model, so that it takes an encoder's runner in the model's place."""

import json
from functools import cache, cached_property
from typing import Any, Self

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from workbench.errors import Unsupported


class NotForPipelines(Unsupported, AttributeError):
    """It is an `AttributeError` too, so that `hasattr(runner, "config")` is false."""


def config_entry(model: PreTrainedModel) -> dict[str, Any]:
    """For a file's metadata: the model's `config.json`, without the path that it was loaded from.

    An encoder's file has no cache, so it leaves out `use_cache` too, and is the same from a run as from an export.
    """

    def without_path(entries: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in entries.items() if name not in ("_name_or_path", "use_cache")}

    config = json.loads(model.config.to_json_string(), object_hook=without_path)
    return {"config": config | {"architectures": [type(model).__name__]}}


@cache
def _named(kind: type, name: str) -> type:
    return type(name, (kind,), {})


class PipelineModel:
    """A base for runners."""

    session: Any
    dtype = torch.float32  # of every file's inputs and outputs

    @property
    def input_modalities(self) -> list[str]:
        return [{"input_ids": "text", "pixel_values": "image"}.get(self.main_input_name, "audio")]

    @property
    def device(self) -> torch.device:
        return self.session.device

    @cached_property
    def config(self) -> PreTrainedConfig:
        if self.session.is_search:
            raise NotForPipelines("pipeline() cannot run a generator's file. Call the runner's generate() instead.")
        if not (entries := self.session.about.get("config")):
            raise NotForPipelines(f"{self.session.path.name} lacks the config that pipeline() needs. Export it again.")
        name = self.session.about["model_type"]
        kind = CONFIG_MAPPING[name] if name in CONFIG_MAPPING else PreTrainedConfig  # noqa: SIM401
        return kind.from_dict(dict(entries))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A pipeline checks by the name of this class whether the model has the right head for its task."""
        entries = "session" in vars(self) and self.session.about.get("config")
        kind: type = type(self)
        return _named(kind, entries["architectures"][0]) if entries else kind

    @property
    def main_input_name(self) -> str:
        return next(iter(self.session.inputs))

    def can_generate(self) -> bool:
        return self.session.is_search

    def to(self, device: torch.device | str) -> Self:
        if torch.device(device) != self.device:
            raise Unsupported(
                f"This runner is on {self.device}, and cannot move to {device}. Give pipeline() device=runner.device, "
                "or open the file again with wb.onnx.load(path, device)."
            )
        return self

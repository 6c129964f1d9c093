"""A card for each optimization: whether to run it, and whether it supports the model."""

from collections.abc import Callable

import ipywidgets as widgets
from transformers import PreTrainedConfig

from workbench.errors import BadArgument
from workbench.models.tasks import Task
from workbench.optimizations.base import Support
from workbench.study import catalog, palette
from workbench.ui.parts import Text, row, show, styled

TITLES = {
    "bettertransformer": "BetterTransformer",
    "jagged": "Jagged kernels",
    "onnx": "ONNX",
    "compile": "torch.compile",
}
ONNX_FILES = {"onnx": "same precision", "onnx:fp32": "fp32", "onnx:fp16": "fp16", "onnx:int8": "int8 (lossy)"}


class Card(widgets.Box):
    """A tick that an unsupported model took away comes back with the next model."""

    def __init__(self, name: str, *more: widgets.Widget) -> None:
        self._wanted = name in catalog.DEFAULT
        self.chosen = widgets.Checkbox(self._wanted, description=TITLES.get(name, name), indent=False)
        self.support = Text()
        accent = styled(widgets.HTML(f'<i style="background: {palette.colour(name)}"></i>'), "wb-accent")
        super().__init__([accent, self.chosen, self.support, *more])
        styled(self, "wb-card")
        self.tell(None)

    def tell(self, support: Support | None) -> None:
        refused = support is not None and not support.ok
        if refused != self.chosen.disabled:
            if refused:
                self._wanted = self.chosen.value
            self.chosen.disabled, self.chosen.value = refused, self._wanted and not refused
        if support is None:
            self.support.say("Waiting for the model's config.", "muted")
        else:
            self.support.say(f"{'– Unsupported' if refused else '✓ Supported'}. {support.reason}", "muted")


class Cards(widgets.VBox):
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.files = {
            name: widgets.Checkbox(name == "onnx", description=title, indent=False)
            for name, title in ONNX_FILES.items()
        }
        files = styled(row(Text(text="ONNX file"), *self.files.values()), "wb-ticks")
        self.by_name = {
            name: Card(name, files) if name == "onnx" else Card(name) for name in (*TITLES, *catalog.plugins())
        }
        super().__init__(list(self.by_name.values()))
        styled(self, "wb-cards")
        self.by_name["onnx"].chosen.observe(lambda change: show(files, change.new), "value")
        for tick in (*self.files.values(), *(card.chosen for card in self.by_name.values())):
            tick.observe(lambda _: on_change(), "value")

    def adapt(self, model: tuple[PreTrainedConfig, Task] | None) -> None:
        """None while no model can be read."""
        offered = catalog.resolve(TITLES) | catalog.plugins()
        gone = Support(False, "It is no longer installed.")
        for name, card in self.by_name.items():
            card.tell(model and (offered[name].support(*model) if name in offered else gone))

    def chosen(self) -> list[str]:
        files = [name for name, tick in self.files.items() if tick.value]
        ticked = [name for name, card in self.by_name.items() if card.chosen.value]
        if not ticked:
            usable = any(not card.chosen.disabled for card in self.by_name.values())
            raise BadArgument("Tick at least one optimization." if usable else "No optimization supports this model.")
        if "onnx" in ticked and not files:
            raise BadArgument("Tick a precision for the ONNX file, or untick ONNX.")
        return [variant for name in ticked for variant in (files if name == "onnx" else [name])]

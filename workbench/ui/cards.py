"""The form's cards: one for each optimization, with whether it supports the model, and its precisions."""

from collections.abc import Callable

import ipywidgets as widgets

from workbench.errors import BadArgument
from workbench.optimizations.base import Support
from workbench.report import views
from workbench.runs import catalog
from workbench.ui.fields import Tick
from workbench.ui.parts import Text, row, show, styled
from workbench.ui.picked import Picked

TITLES = {
    "bettertransformer": "BetterTransformer",
    "jagged": "Jagged kernels",
    "onnx": "ONNX",
    "compile": "torch.compile",
}
PRECISIONS = {
    "jagged": {"jagged": "same precision", "jagged:bf16": "bf16 (lossy)", "jagged:int8": "int8 (lossy)"},
    "onnx": {"onnx": "same precision", "onnx:fp32": "fp32", "onnx:fp16": "fp16", "onnx:int8": "int8 (lossy)"},
}
_LOSSLESS = {*TITLES, "onnx:fp32"}


class Card(widgets.Box):
    def __init__(self, name: str) -> None:
        self.name, self.chosen = name, Tick(TITLES.get(name, name), name in catalog.DEFAULT)
        self.precisions = {variant: Tick(title, variant == name) for variant, title in PRECISIONS.get(name, {}).items()}
        self.support, self.why_not = Text(), Text("wb-muted")
        self._ticks = styled(row(*self.precisions.values(), self.why_not), "wb-ticks")
        accent = styled(widgets.HTML(f'<i style="background: {views.colour(name)}"></i>'), "wb-accent")
        super().__init__([accent, self.chosen, self.support, self._ticks])
        styled(self, "wb-card")
        self.chosen.observe(self._lay_out, "value")
        self._lay_out()
        self.tell(None)

    def tell(self, support: Support | None) -> None:
        self.chosen.allow(support is None or support.ok)
        if support is None:
            self.support.say("Waiting for the model's config.", "muted")
        else:
            self.support.say(f"{'✓ Supported' if support else '– Unsupported'}. {support.reason}", "muted")

    def variants(self) -> list[str]:
        ticked = [name for name, tick in self.precisions.items() if tick.value] if self.precisions else [self.name]
        return ticked if self.chosen.value else []

    def _lay_out(self, _: object = None) -> None:
        show(self._ticks, self.precisions and self.chosen.value)


class Cards(widgets.VBox):
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.by_name = {name: Card(name) for name in (*TITLES, *catalog.plugins())}
        super().__init__(list(self.by_name.values()))
        styled(self, "wb-cards")
        for card in self.by_name.values():
            for tick in (card.chosen, *card.precisions.values()):
                tick.observe(lambda _: on_change(), "value")

    @property
    def ticked(self) -> list[str]:
        return [variant for card in self.by_name.values() for variant in card.variants()]

    @property
    def may_lose_quality(self) -> bool:
        """A plug-in may be lossy too."""
        return not _LOSSLESS.issuperset(self.ticked)

    def adapt(self, model: Picked | None) -> None:
        """None while no model can be read."""
        offered = catalog.resolve(TITLES) | catalog.plugins()
        gone = Support(False, "It is no longer installed.")
        for name, card in self.by_name.items():
            if model is None:
                card.tell(None)
            else:
                card.tell(offered[name].support(model.config, model.task) if name in offered else gone)

    def offer_precisions(self, model: Picked | None, is_float32_on_cpu: bool) -> None:
        card, reasons = self.by_name["jagged"], []
        for name, optimization in catalog.LOSSY_JAGGED.items():
            support = optimization.support(model.config, model.task) if model else Support(True, "")
            if support and not is_float32_on_cpu:
                support = Support(False, "bf16 and int8 are for a float32 model on the CPU.")
            card.precisions[name].allow(support.ok)
            reasons += [] if support else [support.reason]
        card.why_not.say(reasons[-1] if reasons else "")

    def chosen(self) -> list[str]:
        for card in self.by_name.values():
            if card.chosen.value and not card.variants():
                raise BadArgument(f"Tick a precision for {card.chosen.description}, or untick it.")
        if not self.ticked:
            usable = any(not card.chosen.disabled for card in self.by_name.values())
            raise BadArgument("Tick at least one optimization." if usable else "No optimization supports this model.")
        return self.ticked

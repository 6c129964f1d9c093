"""The form's cards: one for each optimization, with whether it supports the model, and its precisions."""

from collections.abc import Callable, Mapping

import ipywidgets as widgets

from workbench.errors import BadArgument
from workbench.optimizations.base import Support
from workbench.report import views
from workbench.report.glossary import MEANINGS
from workbench.runs import catalog
from workbench.ui.fields import Tick
from workbench.ui.parts import Text, explained, row, show, styled
from workbench.ui.picked import Picked
from workbench.variants import DEFAULT, TITLES, VARIANTS, precisions_of


class Card(widgets.Box):
    def __init__(self, name: str) -> None:
        self.name, self.chosen = name, Tick(TITLES.get(name, name), name in DEFAULT)
        others = {f"{name}:{precision}": Tick(precision) for precision in precisions_of(name)}
        self.precisions = {name: Tick("same precision", True), **others} if others else {}
        self.support, self.why_not = Text(explains=True), Text("wb-muted")
        for tick, term in [(self.chosen, name), *((tick, tick.description) for tick in others.values())]:
            if term in MEANINGS:
                explained(tick, term)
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

    def offer_precisions(self, supports: Mapping[str, Support], device: str, dtype: str) -> None:
        """`supports` is empty while no model can be read."""
        refusal = ""
        for name, tick in list(self.precisions.items())[1:]:
            spec, support = VARIANTS[name], supports.get(name, Support(True, ""))
            reason = spec.refusal(device, dtype) if support else support.reason
            tick.description = spec.precision + " (lossy)" * spec.is_lossy(dtype)
            is_same = (spec.precision, dtype) == ("fp32", "float32")  # as the first tick
            tick.allow(not (reason or is_same))
            show(tick, not is_same)
            refusal = reason or refusal
        self.why_not.say(refusal)

    def variants(self) -> list[str]:
        ticked = [name for name, tick in self.precisions.items() if tick.value] if self.precisions else [self.name]
        return ticked if self.chosen.value else []

    def _lay_out(self, _: object = None) -> None:
        show(self._ticks, self.precisions and self.chosen.value)


class Cards(widgets.VBox):
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.by_name = {name: Card(name) for name in (*TITLES, *catalog.plugins())}
        self._supports: dict[str, Support] = {}
        self.offer_precisions("cpu", "float32")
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
        return any(name not in VARIANTS or VARIANTS[name].is_lossy(self._dtype) for name in self.ticked)

    def adapt(self, model: Picked | None) -> None:
        """None while no model can be read."""
        offered = catalog.resolve(VARIANTS) | catalog.plugins()
        self._supports = {n: each.support(model.config, model.task) for n, each in offered.items()} if model else {}
        for name, card in self.by_name.items():
            card.tell(self._supports.get(name, Support(False, "It is no longer installed.")) if model else None)

    def offer_precisions(self, device: str, dtype: str) -> None:
        """For an original that will run on such a device, in this dtype."""
        self._dtype = dtype
        for card in self.by_name.values():
            card.offer_precisions(self._supports, device, dtype)

    def chosen(self) -> list[str]:
        for card in self.by_name.values():
            if card.chosen.value and not card.variants():
                raise BadArgument(f"Tick a precision for {card.chosen.description}, or untick it.")
        if not self.ticked:
            usable = any(not card.chosen.disabled for card in self.by_name.values())
            raise BadArgument("Tick at least one optimization." if usable else "No optimization supports this model.")
        return self.ticked

"""Further models for Find the best to hold against the first."""

from collections.abc import Callable
from functools import partial

import ipywidgets as widgets

from workbench.ui.parts import row, styled
from workbench.ui.picker import ModelBox


class MoreModels(widgets.VBox):
    """A box for each. `button` adds one, and belongs beside the first model's box."""

    children: tuple[widgets.Widget, ...]

    def __init__(self, on_change: Callable[[], None]) -> None:
        super().__init__()
        self._on_change, self.boxes = on_change, list[ModelBox]()
        about = "Hold another model for the same task against this one"
        self.button = styled(widgets.Button(description="Add a model", icon="plus", tooltip=about), "wb-fitted")
        self.button.on_click(self._add)
        styled(self, "wb-stack", "wb-more-models")

    @property
    def names(self) -> list[str]:
        return [name for box in self.boxes if (name := box.value.strip())]

    def _add(self, _: object) -> None:
        box = ModelBox("", again=lambda: None, label="Another model")
        remove = styled(widgets.Button(description="Remove", icon="times"), "wb-fitted")
        line = styled(row(box, remove), "wb-bottom")
        box.observe(lambda _: self._on_change(), "value")
        remove.on_click(partial(self._remove, box, line))
        self.boxes.append(box)
        self.children = (*self.children, line)

    def _remove(self, box: ModelBox, line: widgets.Box, _: object) -> None:
        self.boxes = [other for other in self.boxes if other is not box]
        self.children = tuple(other for other in self.children if other is not line)
        self._on_change()

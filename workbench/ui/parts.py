"""Small pieces of layout, styled by panel.css."""

import json
from collections.abc import Callable, Sequence
from html import escape
from importlib import resources
from typing import Any

import anywidget
import ipywidgets as widgets

from workbench.errors import explain
from workbench.report import glossary
from workbench.report.glossary import MEANINGS


def styled(widget: Any, *classes: str) -> Any:
    for name in classes:
        widget.add_class(name)
    return widget


def toggle(widget: widgets.DOMWidget, name: str, is_on: object) -> None:
    """Give or take a CSS class."""
    (widget.add_class if is_on else widget.remove_class)(name)


def stylesheet(name: str, before: str = "") -> widgets.HTML:
    css = resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
    return styled(widgets.HTML(f"<style>{before}{css}</style>"), "wb-style")


def show(widget: widgets.DOMWidget, visible: object) -> None:
    widget.layout.display = None if visible else "none"


def row(*children: widgets.Widget) -> widgets.Box:
    return styled(widgets.Box(children), "wb-row")


def offer(field: Any, options: Sequence[tuple[str, Any]], newest: bool = False) -> None:
    """Give a field these labels and values. Its choice stays if it can, and is otherwise the first.

    With `newest`, a first option that is new is chosen.
    """
    if tuple(options) != tuple(field.options):
        values, chosen = [value for _, value in options], field.value
        stays = chosen in values and not (newest and options[0] not in field.options)
        field.options = tuple(options)
        field.value = chosen if stays else next(iter(values), None)


def explained(field: Any, term: str) -> Any:
    """The field shows the meaning of this term of the glossary, on hover and while it has the focus."""
    return styled(field, "wb-explained", _class_of(term))


def meanings() -> str:
    """The style rules that `explained` needs."""
    rule = ".wb-panel .{}:is(:hover, :has(:focus-visible))::after {{ content: {}; }}"
    return "\n".join(
        rule.format(_class_of(name), json.dumps(text, ensure_ascii=False)) for name, text in MEANINGS.items()
    )


def _class_of(term: str) -> str:
    return f"wb-about-{list(MEANINGS).index(term)}"


class Text(widgets.HTML):
    """Plain text, hidden while it is empty. If it `explains`, the glossary's terms in it show their meaning."""

    def __init__(self, *classes: str, text: str = "", explains: bool = False) -> None:
        super().__init__()
        self._as_html = glossary.explained if explains else escape
        styled(self, "wb-text", *classes)
        self.say(text)

    def say(self, text: str, tone: str = "") -> None:
        self.value = f'<span class="wb-{tone}">{self._as_html(text)}</span>' if tone else str(self._as_html(text))
        show(self, text)


def guarded(job: Callable[[], object], say: Callable[[str], object]) -> None:
    """Do the job. An error, or a call of `sys.exit`, becomes a sentence."""
    try:
        job()
    except BaseException as error:
        say(explain(error))


class Reveal(anywidget.AnyWidget):
    """`send` scrolls its row to the top of the window, unless that row is out of sight or the user is typing."""

    _esm = """
    export default {
      render({ el, model }) {
        const reveal = () => {
          const row = el.closest(".wb-row");
          const { top } = row.getBoundingClientRect();
          const isLow = top > innerHeight / 3 && top < innerHeight && row.checkVisibility({ visibilityProperty: true });
          if (isLow && !document.activeElement.isContentEditable) row.scrollIntoView({ block: "start" });
        };
        model.on("msg:custom", reveal);
        return () => model.off("msg:custom", reveal);
      },
    };
    """

    def __init__(self) -> None:
        super().__init__()
        show(self, False)


class Keys(anywidget.AnyWidget):
    """With the focus on a list or a tick, JupyterLab takes an arrow to mean the next cell, and `x` to cut this one.

    It listens on the document, so plain keys from the panel stop just short of that. Chords and Escape still pass.
    """

    _esm = """
    function keep(event) {
      const chord = event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter");
      if (!chord && event.key !== "Escape" && event.target.closest?.(".wb-panel")) event.stopPropagation();
    }

    export default {
      render() {
        const own = (event) => keep(event); // each view removes its own listener
        document.body.addEventListener("keydown", own);
        return () => document.body.removeEventListener("keydown", own);
      },
    };
    """

    def __init__(self) -> None:
        super().__init__()
        show(self, False)

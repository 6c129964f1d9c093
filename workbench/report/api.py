"""What `compare` and `sweep` return: their data, which can also print, draw and save itself."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from html import escape
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from workbench.errors import BadArgument, WorkbenchError, explain
from workbench.files import as_path, staged
from workbench.report import verdict, views
from workbench.report.data import Comparison, Sweep

FORMAT = 1


class Report(Comparison):
    """`report["jagged"]` is that variant's result, and `report["baseline"]` the untouched model's."""

    @property
    def verdict(self) -> str:
        """The findings in a few sentences."""
        return verdict.of_report(self)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """As JSON that `load` reads, or as one HTML page that opens offline."""
        return _save(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        from pydantic import TypeAdapter, ValidationError

        file = as_path(path)
        try:
            data = json.loads(file.read_bytes())
        except OSError as error:
            raise BadArgument(f"Cannot read {path}: {error.strerror}.") from error
        except ValueError as error:
            raise BadArgument(f"{path} is not a saved report, or is damaged: {error}.") from error
        if not isinstance(data, dict) or not isinstance(data.get("format"), int):
            raise BadArgument(f"{path} is not a saved report: it has no format number.")
        if data["format"] > FORMAT:
            raise BadArgument(f"{path} has format {data['format']}, newer than {FORMAT}. Upgrade the workbench.")
        if "points" in data:
            raise BadArgument(f"{path} is a saved sweep, not the report of a comparison.")
        try:
            report = cls(**vars(TypeAdapter(Comparison).validate_python(data)))
            repr(report)  # figures of the right types may still not add up to a verdict
        except ValidationError as error:
            first = error.errors()[0]
            raise BadArgument(f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}.") from error
        except (ArithmeticError, LookupError, ValueError) as error:
            raise BadArgument(f"{path} is damaged: its results do not fit together ({explain(error)}).") from error
        return report

    def __repr__(self) -> str:
        return views.as_text(self)

    def _repr_html_(self) -> str:
        return str(views.html().report(self))


def _save(results: "Report | Curves", path: str | os.PathLike[str]) -> Path:
    path = as_path(path)
    check_destination(path)
    if path.suffix.lower() == ".json":
        text = json.dumps({"format": FORMAT, "verdict": results.verdict, **asdict(results)}, allow_nan=False) + "\n"
    else:
        text = import_module("workbench.report.page").as_page(results)
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")
    return path


def check_destination(path: Path, suffixes: Sequence[str] = (".json", ".html", ".htm")) -> None:
    if path.suffix.lower() not in suffixes:
        raise BadArgument(f"{path} must end in {' or '.join(suffixes[:2])}.")
    if path.suffix.lower() != ".json" and not find_spec("plotly"):
        raise WorkbenchError("An HTML report needs plotly. Install it, or save JSON and make the page elsewhere.")
    if not path.parent.is_dir():
        raise BadArgument(f"Cannot write {path}: the folder {path.parent} does not exist.")


class Curves(Sweep):
    """Iterating gives the points, in the order that they were measured. In a notebook it draws itself."""

    @property
    def verdict(self) -> str:
        return verdict.of_sweep(self)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """As JSON, or as one HTML page that opens offline."""
        return _save(self, path)

    def __repr__(self) -> str:
        return views.sweep_as_text(self)

    def _ipython_display_(self) -> None:
        """The table follows the figure, so that something is left where the figure cannot be drawn."""
        display: Any = import_module("IPython.display").display
        figures = import_module("workbench.report.sweep_figure")
        figure = figures.sweep_figure(self)
        display({"application/vnd.plotly.v1+json": figures.for_a_cell(figure), "text/plain": self.verdict}, raw=True)
        table = f"<p><strong>{escape(self.verdict)}</strong></p>{views.html().sweep(self)}"
        display({"text/html": table, "text/plain": repr(self)}, raw=True)

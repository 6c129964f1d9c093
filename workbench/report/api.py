"""What each kind of run returns: its data, which can also print, draw and save itself."""

import json
import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from importlib import import_module
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, Self, TypeAlias

from workbench.capacity_records import CapacityRun
from workbench.errors import BadArgument, WorkbenchError
from workbench.files import as_path, check_parents, parse_json, staged
from workbench.records import GROUP_OF, Comparison, Quality, Sweep, grouped, with_score
from workbench.report import views
from workbench.report.components import ComponentRun
from workbench.report.headline import headline
from workbench.report.operators import OperatorRun
from workbench.report.tokenization import TokenizerRun
from workbench.report.verdict import findings
from workbench.units import counted

FORMAT = 1


class _Run:
    """What all kinds of run share."""

    _KIND: ClassVar[str]

    @property
    def headline(self: Any) -> str:
        """The answer in one line."""
        return headline(self).text

    @property
    def verdict(self: Any) -> str:
        """The findings in a few sentences."""
        return " ".join(findings(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        if isinstance(run := load(path), cls):
            return run
        how = "in the panel's Runs tab" if isinstance(run, ComponentRun) else f"with wb.{type(run).__name__}.load"
        raise BadArgument(f"{path} is {run._KIND}, not {cls._KIND}. Open it {how}.")

    def save(self: Any, path: str | os.PathLike[str]) -> Path:
        """As JSON that `load` reads, or as one HTML page that opens offline."""
        path = as_path(path)
        check_destination(path)
        if path.suffix.lower() == ".json":
            text = as_json(self) + "\n"
        else:
            text = import_module("workbench.report.page").as_page(self)
        with staged(path) as draft:
            draft.write_text(text, encoding="utf-8", errors="replace")
        return path

    def __repr__(self: Any) -> str:
        return "\n".join([*findings(self), "", views.as_text(self)])

    def _repr_html_(self) -> str:
        """The verdict and the table, with no script or style."""
        macros = views.html()
        return str(macros.cell(macros.summary(self) + macros.figures(self)))

    def _ipython_display_(self) -> None:
        display: Any = import_module("IPython.display").display
        if not find_spec("plotly"):
            display({"text/html": self._repr_html_(), "text/plain": repr(self)}, raw=True)
            return
        for output in import_module("workbench.report.page").as_outputs(self):
            display(output, raw=True)


class Report(Comparison, _Run):
    """`report["jagged"]` is that variant's result, and `report["original"]` or `report["baseline"]` the original's."""

    _KIND = "the report of a comparison"


class Curves(Sweep, _Run):
    """Iterating gives the points, in the order that they were measured. In a notebook it draws itself."""

    _KIND = "a saved sweep"


class Capacity(CapacityRun, _Run):
    """`requests_per_s` and `interval` are those of the better of its `layouts`."""

    _KIND = "a saved run of capacity"

    def cores_for(self, requests_per_s: float) -> int:
        """The cores for this rate, within the same budget. It warns where that is not the number that was measured."""
        if not (isinstance(requests_per_s, Real) and 0 < requests_per_s < math.inf):
            raise BadArgument(f"requests_per_s must be a number above 0, not {requests_per_s!r}.")
        if self.device != "cpu":
            raise WorkbenchError(f"This folder runs on a GPU, so cores do not decide its rate. {self.headline}.")
        if not self.requests_per_s:
            raise WorkbenchError(f"{self.headline}, so no number of cores follows from this run.")
        if (cores := self.scaled_cores(requests_per_s)) != self.cores:
            warnings.warn(
                f"{counted(cores, 'core')} is an estimate, scaled from the {self.cores} that were measured. Measure it "
                "on that many, since cores share memory and caches, and two of a cloud's may be one core's threads.",
                stacklevel=2,
            )
        return cores


class OperatorReport(OperatorRun, _Run):
    _KIND = "a run of the Kernel tab"


class TokenizerReport(TokenizerRun, _Run):
    _KIND = "a run of the Tensorizer tab"


AnyRun: TypeAlias = Report | Curves | Capacity | OperatorReport | TokenizerReport
# A file is of the kind whose own field it has. With none of these, it is a `Report`.
_KINDS = {"layouts": Capacity, "points": Curves, "least_bytes": OperatorReport, "rows": TokenizerReport}


def as_json(run: AnyRun) -> str:
    data = {"format": FORMAT, "verdict": run.verdict, **asdict(run, dict_factory=_without_groups)}
    return json.dumps(data, allow_nan=False)


def load(path: str | os.PathLike[str]) -> AnyRun:
    try:
        return from_json(as_path(path).read_bytes(), path)
    except OSError as error:
        raise BadArgument(f"Cannot read {path}: {error.strerror}.") from error


def from_json(text: str | bytes, path: object) -> AnyRun:
    """An error names the text as `path`."""
    from pydantic import TypeAdapter, ValidationError

    try:
        data = parse_json(text)
    except ValueError as error:
        raise BadArgument(f"{path} is not a saved report, or is damaged: {error}.") from error
    if not isinstance(data, dict) or not isinstance(data.get("format"), int):
        raise BadArgument(f"{path} is not a saved report: it has no format number.")
    if data["format"] > FORMAT:
        raise BadArgument(f"{path} has format {data['format']}, newer than {FORMAT}. Upgrade the workbench.")
    kind: Any = next((kind for field, kind in _KINDS.items() if field in data), Report)
    try:
        run = kind(**vars(TypeAdapter(kind.__base__).validate_python(_with_groups(data))))
        repr(run)  # figures of the right types may still not add up to a verdict
        if isinstance(run, Curves) and not {point.shape for point in run} <= {*run.planned}:
            raise LookupError("a point is not among those planned")
    except ValidationError as error:
        first = error.errors()[0]
        raise BadArgument(f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}.") from error
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise BadArgument(f"{path} is damaged: its results do not fit together. Save it again.") from error
    return run


def _without_groups(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """In a file, a result's fields all stand side by side."""
    found: dict[str, Any] = {}
    for name, value in fields:
        found |= value if name in GROUP_OF.values() else {name: value}
    return found


def _with_groups(data: Any) -> Any:
    """A file's content, with each result in it in the shape of a `Result`."""
    from pydantic import TypeAdapter

    if isinstance(data, list):
        return list(map(_with_groups, data))
    if not isinstance(data, dict):
        return data
    if not data.keys() >= {"name", "status"}:
        return {name: _with_groups(value) for name, value in data.items()}
    if score := data.pop("score", None):
        data["quality"] = with_score(TypeAdapter(Quality | None).validate_python(data.get("quality")), **score)
    return grouped(data)


def check_destination(path: Path, suffixes: Sequence[str] = (".json", ".html", ".htm")) -> None:
    if path.suffix.lower() not in suffixes:
        raise BadArgument(f"{path} must end in {' or '.join(suffixes[:2])}.")
    if path.suffix.lower() != ".json" and not find_spec("plotly"):
        raise WorkbenchError("An HTML report needs plotly. Install it, or save JSON and make the page elsewhere.")
    check_parents(path)

"""What a comparison found, as plain data that is saved as JSON."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from workbench.errors import BadArgument, WorkbenchError, explain
from workbench.files import as_path, staged
from workbench.measure.findings import Budget, ExportedFile, Operator, Parity, Score, Status
from workbench.study import verdict, views

FORMAT = 1
BASELINE = "baseline"


@dataclass(frozen=True)
class Result:
    """One variant. Times are for one batch; the speed-up is None until a round has been timed."""

    name: str
    status: Status
    reason: str
    ran: str = ""  # what really ran: kernels, provider, layers
    speedup: float | None = None
    speedup_interval: tuple[float, float] | None = None
    latency_ms: float | None = None
    latency_interval_ms: tuple[float, float] | None = None
    device_ms: float | None = None  # between CUDA events
    rounds_ms: tuple[float, ...] = ()
    conversion_s: float | None = None
    first_call_ms: float | None = None
    parity: Parity = field(default_factory=Parity)
    file: ExportedFile | None = None
    p50_ms: float | None = None  # over single calls
    p95_ms: float | None = None
    throughput: float | None = None  # inputs a second
    peak_bytes: int | None = None  # that one call takes, beyond the weights
    operators: tuple[Operator, ...] = ()
    product_share: float | None = None
    score: Score | None = None
    budget: Budget | None = None
    code: str = ""  # Python that applies it
    detoured: bool = False  # whether a conversion took the ordinary path on any batch; `ran` says why

    @property
    def kept_parity(self) -> bool:
        return self.status in ("match", "close")


@dataclass(frozen=True)
class InputSummary:
    source: str
    count: int
    batches: int
    batch_size: int
    padding: float | None  # the share of positions
    truncated: int
    given: int | None = None  # where `count` is a sample of them


@dataclass(frozen=True, repr=False)
class Report:
    """`report["jagged"]` is that variant's result, and `report["baseline"]` the untouched model's."""

    model: str
    task: str
    device: str
    dtype: str
    hardware: str
    versions: dict[str, str]
    created: str
    inputs: InputSummary
    generate: dict[str, Any] | None
    results: tuple[Result, ...]
    sorted_baseline: Result | None = None  # the untouched model on batches sorted by length; only its time is taken
    notes: tuple[str, ...] = ()
    complete: bool = True  # False while the run goes on, and if it was stopped
    noisy: bool = False  # a note says how
    budget_ms: float | None = None
    code: str = ""  # Python that repeats the run

    def __getitem__(self, name: str) -> Result:
        return result_named(self.results, name)

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __contains__(self, name: object) -> bool:
        return any(result.name == name for result in self)

    @property
    def verdict(self) -> str:
        """The findings in a few sentences."""
        return verdict.of_report(self)

    @property
    def winner(self) -> Result | None:
        """The fastest variant that kept parity, if any is surely faster than the baseline."""
        return verdict.winner(self.results)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """As JSON that `load` reads, or as one HTML page that opens offline."""
        path = as_path(path)
        check_destination(path)
        if path.suffix.lower() == ".json":
            text = json.dumps({"format": FORMAT, "verdict": self.verdict, **asdict(self)}, allow_nan=False) + "\n"
        else:
            text = import_module("workbench.study.page").as_page(self)
        with staged(path) as draft:
            draft.write_text(text, encoding="utf-8", errors="replace")
        return path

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
        try:
            report = TypeAdapter(cls).validate_python(data)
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
        return views.as_html(self)


def result_named(results: Sequence[Result], name: str) -> Result:
    for result in results:
        if result.name == name:
            return result
    raise KeyError(f"No result is named {name!r}. There are: {', '.join(result.name for result in results)}.")


def check_destination(path: Path, suffixes: Sequence[str] = (".json", ".html", ".htm")) -> None:
    if path.suffix.lower() not in suffixes:
        raise BadArgument(f"{path} must end in {' or '.join(suffixes[:2])}.")
    if path.suffix.lower() != ".json" and not find_spec("plotly"):
        raise WorkbenchError("An HTML report needs plotly. Install it, or save JSON and make the page elsewhere.")
    if not path.parent.is_dir():
        raise BadArgument(f"Cannot write {path}: the folder {path.parent} does not exist.")

"""The library and the command line need none of the packages that the panel and the charts do."""

import subprocess
import sys

import pytest

import workbench as wb

ABSENT = ["IPython", "ipykernel", "ipywidgets", "anywidget", "jupyterlab", "jupyter_core", "jupyter_server", "plotly"]
# A module that is None in sys.modules fails to import, and `find_spec` does not find it.
PROGRAM = f"""
import sys
sys.modules.update(dict.fromkeys({ABSENT}))

import workbench as wb
from workbench.cli import main
from workbench.measure import timing
from workbench.runs import screening

timing.BUDGET_S = screening.LEAST_MS = 0.0
model, texts = sys.argv[1], ["the soup was cold", "thanks"]
report = wb.compare(model, ["jagged", "onnx"], texts)
print(report)
report.save("run.json")
wb.Optimized.load(wb.optimize(model, texts, optimizations=["onnx"]).save("best", name="onnx"))
sys.exit(main(["compare", model, "--html", "run.html"]))
"""


@pytest.mark.slow
def test_compare_optimize_and_json_work_and_a_page_says_what_it_needs(bert_folder, tmp_path):
    done = subprocess.run([sys.executable, "-c", PROGRAM, bert_folder], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "An HTML report needs plotly" in done.stderr, done.stderr
    report = wb.Report.load(tmp_path / "run.json")
    assert [result.status for result in report] == ["match"] * 3 and report.verdict in done.stdout.replace("\n", " ")
    assert wb.Optimized.load(tmp_path / "best").report.complete

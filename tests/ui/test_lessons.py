"""The lessons run in a real kernel, on smaller settings, with no network and only the files that `fetch` downloads."""

import json
import os
import re
from pathlib import Path

import nbformat
import pytest
from huggingface_hub import constants, hf_hub_download
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from workbench.cli import main
from workbench.data.calibration import MOST_CALIBRATION
from workbench.hub.listing import listed_files
from workbench.ui.notebooks import files_of
from workbench.units import size_text

ROOT = Path(__file__).parents[2]
NOTEBOOKS = ROOT / "notebooks"
LESSONS = sorted(NOTEBOOKS.glob("lesson-*.ipynb"))
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PLOTLY = "application/vnd.plotly.v1+json"
FRESH_AND_QUICK = """
%reset -f
from workbench.data import calibration
from workbench.measure import timing
from workbench.measure.timing import queueing
from workbench.runs import trial
timing.BUDGET_S, timing.SAMPLE_S = 0.0, 1e-6
queueing.TRIAL_S, queueing.TRIAL_REQUESTS, queueing.IDLE_S = 0.0, 1, 0.02
trial._profile = lambda _: ()
calibration.MOST_CALIBRATION = 4
del timing, queueing, trial
"""
# A reader may do the exercises in any order, so an answer must not need what another one defined.
REMEMBER_NAMES = "lesson_names = {*globals(), 'lesson_names'}"
FORGET_NEW_NAMES = "[globals().pop(name) for name in globals().keys() - lesson_names if name[0] != '_'];"
EXERCISE = re.compile(
    r"\*\*Exercise (\d)\.\*\* .+\n\n<details>\n<summary>Answer</summary>\n\n"
    r"```python\n((?s:.+))\n```\n\n(?s:.+)\n\n</details>"
)
# Code that runs after the cell with that id. It makes the settings smaller, or asserts what the lesson's text claims
# whatever the clock says. There, `printed` is what the cell printed, and `charts` holds the traces of its charts.
AFTER = {
    "lesson-1-padding": {
        "settings": "TEXTS, BATCH_SIZE, TYPICAL_WORDS, ROUNDS, PADDINGS = 8, 4, 4, 1, [0.0, 0.5]",
        "check": "assert difference < 1e-4",
        "measure": """
def count(name):
    shapes = []
    hook = model.register_forward_pre_hook(lambda *call: shapes.append(call[2]["input_ids"].numel()), with_kwargs=True)
    measure({name: ways[name]})
    hook.remove()
    return sum(shapes)

bars, dots = charts[0]
assert bars["y"][1] == count("original") / count("original, sorted")  # it predicts for the batches that it times
assert bars["y"][2] > bars["y"][1] > bars["y"][0] == 1 and len(dots["y"]) == 3 * ROUNDS
""",
        "sweep": 'assert [point["jagged"].status for point in curves] == ["match", "match"]',
        "exercise-1": 'assert charts[0][0]["y"] == [1, 1, 1]',
        "exercise-2": 'assert charts[0][0]["y"][1] == 1 < charts[0][0]["y"][2]',
        "exercise-3": 'assert charts[0][0]["y"] == [1, 1, 1]',
        "exercise-4": "assert _.sorted_baseline.timing.speedup",
    },
    "lesson-2-bettertransformer": {
        "settings": "LAYERS, WIDTH = 2, 64",
        "convert": 'assert printed.count("True") == 2',
        "tally": """
fused = "_transformer_encoder_layer_fwd"
assert fused in charts[0][1]["y"] and tallies["bettertransformer"][fused] > LAYERS > tallies["original"][fused]
assert tallies["original"]["linear"] > tallies["bettertransformer"]["linear"] == 0
""",
        "compare": 'assert report["bettertransformer"].status == "match" and report.sorted_baseline',
        "guess": 'assert (printed.count("✓"), printed.count("✕")) == (1, 5)',
        "exercise-1": 'assert calls_of(fast, full).total() < tallies["bettertransformer"].total() / 2',
        "exercise-3": 'assert "It fell back" in printed',
        "exercise-4": "assert off_by > 200 * 2e-4",
    },
    "lesson-3-beam-search": {
        "settings": "BEAMS = [1, 8]",
        "beams": 'assert printed.count("✓") == 2 and scores[0][0] < scores[1][0] < 0',
        "ban": """
def said(tokens):
    return " ".join(tokenizer.batch_decode(tokens, skip_special_tokens=True))

assert "maison" in said(free) and "maison" not in said(masked) and said(masked[1:]).startswith("Maison")
assert "maison" not in said(worded).lower() and "logement" in said(worded) and "Chambre" in said(worded)
""",
        "opening": """
assert reopened[0, 1] != free[0, 1] and said(reopened[1:]) == said(free[1:])
prompts, NEW_TOKENS = prompts[1:2], 4  # for the comparisons
""",
        "compare": 'assert report["onnx"].status == "match"',
        "exercise-1": "assert not any(word in said(fewer_words).lower() for word in more)",
        "exercise-2": "assert short.count_nonzero() < free.count_nonzero() < long.count_nonzero()",
        "exercise-3": 'assert "3" in said(with_digits) and "trois" in said(without_digits)',
        "exercise-4": 'assert _["onnx:int8"].quality and _.winner is None',
    },
    "lesson-4-jagged-softmax": {
        "settings": "ROWS, SEGMENTS, ROUNDS = 300, [2, 200], 2",
        "compile": """
assert "div" in printed.split("runs:")[1]
for width, ends in [(16, [0, 3]), (16, [0, 3, 2]), (16, [-1, 2]), (3, [0, 2])]:
    try:
        our_kernel(torch.zeros(2, width), torch.tensor(ends))
    except ValueError:
        continue
    raise AssertionError(f"The kernel was given {width} columns and the offsets {ends}.")
""",
        "check": 'assert printed.count("✓") == 5 and cuts[1].diff().min() == 0',
        "benchmark": 'assert [trace["name"] for trace in charts[0]] == [*ways, "copy"]',
        "exercise-1": 'assert largest_error(careless, values) < 1e-4 and printed.endswith("1000: nan\\n")',
        "exercise-4": 'assert printed.endswith("True\\n")',
    },
    "lesson-5-tensorizer": {
        "mistakes": """
reached = [[max(row[:14]) > 1e-4, max(row[14:]) > 1e-4] for row in errors]
assert reached == [[False, False], [True, False], [True, True], [False, True]], reached
""",
        "file": 'assert printed.count("✓") == len(AWKWARD)',
        "exercise-1": 'assert printed.count("</s> the ferry leaves </s>") == 2 and "die fähre geht </s>" in printed',
        "exercise-2": """assert "en → </s> <unk> </s>" in printed and "'fr' is unknown" in printed""",
        "exercise-3": 'assert printed.startswith("<s> ") and "? </s> </s> " in printed',
        "exercise-4": 'assert printed.count("✓") == 3',
    },
    "lesson-6-benchmarks": {
        "settings": "TEXTS, TRIALS, ROUNDS, PAD_TO = TEXTS[:2], 2, 1, 16",
        "cheat": 'assert [result.status for result in report] == ["match", "match", "mismatch", "match"]',
        "exercise-2": "assert torch.get_num_threads() == threads",
        "exercise-3": 'assert (result.status, result.parity.first_bad_layer) == ("mismatch", 2)',
    },
    "lesson-7-int8": {
        # The text describes the map that the whole calibration gives.
        "settings": f"TEXTS, BITS, calibration.MOST_CALIBRATION = 48, [8, 5], {MOST_CALIBRATION}",
        "outliers": "assert sorted(peaks)[-1] > 3 * sorted(peaks)[-2]",
        "cosine": 'assert 1 > measures["mean cosine"][0] > measures["neighbours kept"][0] > kept(vectors[1]).mean()',
        "samples": 'assert "Groups of 4 texts lose from 0.0%" in printed',
        "real": """
(cells,) = (traces[0]["text"] for traces in charts if "% · in float" in str(traces[0].get("text")))
shares = [(float(text.strip("<b>").split("%")[0]), y, x) for y, row in enumerate(cells) for x, text in enumerate(row)]
darkest = sorted(shares)[-3:]
assert sorted((y, x) for _, y, x in darkest) == [(0, 3), (1, 3), (2, 3)] and darkest[0][0] > 0.8 * darkest[2][0]
assert sum("in float" in cells[y][x] for _, y, x in darkest) == str(cells).count("in float") == 2
assert report[int8].status == "close" and report[int8].quality.metric == "top-10 overlap"
""",
        "interval": "assert 0 < low < quality.drop < high < MAX_DROP and quality.needed is None",
        "exercise-1": "assert per_batch < per_token",
        "exercise-2": 'assert errors["values"] > errors["weights"]',
        "exercise-3": """
assert (strict[int8].quality.drop, strict[int8].status) == (quality.drop, "mismatch")
calibration.MOST_CALIBRATION = 4
""",
        "exercise-4": "assert few.needed == 30",
        "exercise-5": """
rows = [line.split()[-4:-2] for line in printed.splitlines()]
assert rows[:3] == [["float", "5.6%"], ["float", "11.1%"], ["int8", "16.7%"]]
""",
    },
    "lesson-8-shipping": {
        "settings": 'TEXTS, VARIANTS, BUDGET_MS, CORES, DEMAND = 32, ["onnx", "jagged:int8"], 5000, 1, 10**6',
        "optimize": 'assert [result.status for result in best.report] == ["match", "match", "close"]',
        "save": 'assert "run.py" in printed and "torch" not in printed',
        "run": "assert embeddings[0] @ embeddings[1] > 0.4 > 0.2 > embeddings[0] @ embeddings[2]",
        "cores": "assert load.cores == 1 and int(printed.split()[-1]) >= DEMAND / load.requests_per_s",
        "exercise-1": 'assert lossless.name == "onnx"',
        "exercise-2": "assert cosines.min() > 0.99 and (megabytes(folder) < megabytes(second) / 2) == chosen.lossy",
        "exercise-3": "assert hopeless.requests_per_s == 0",
    },
}
# The warnings that a lesson's text announces. No other cell may write to stderr.
WARNINGS = {
    "lesson-2-bettertransformer": {"exercise-3": "falling back to the original"},
    "lesson-8-shipping": {"cores": "is an estimate", "exercise-3": "even one request at a time"},
}


def code_of(notebook):
    """By the cell's id, the code of each cell and of each exercise's answer."""
    code = {}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            code[cell.id] = cell.source
        elif exercise := EXERCISE.fullmatch(cell.source):
            code[f"exercise-{exercise[1]}"] = exercise[2]
    return code


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    for model, files in files_of(LESSONS).items():
        for file in files:
            source = Path(hf_hub_download(model, file))
            (link := cache / source.relative_to(constants.HF_HUB_CACHE)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(source)
        repository = f"models--{model.replace('/', '--')}"
        assert listed_files(model)
        for records in ("refs", ".workbench"):
            (cache / repository / records).symlink_to(Path(constants.HF_HUB_CACHE, repository, records))
    manager = AsyncKernelManager()
    offline = os.environ | {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
    run_sync(manager.start_kernel)(cwd=tmp_path_factory.mktemp("class"), env=offline)
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@pytest.mark.hub
@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_and_its_answers_run_and_find_what_they_teach(kernel, path):
    code, after = code_of(nbformat.read(path, 4)), AFTER[path.stem]
    assert after.keys() <= code.keys()
    client, warnings, drawn = NotebookClient(new_notebook(), km=kernel, timeout=600), {}, 0

    def run(source):
        client.nb.cells.append(cell := new_code_cell(source))
        return client.execute_cell(cell, len(client.nb.cells) - 1).outputs

    with client.setup_kernel():
        try:
            run(FRESH_AND_QUICK)
            for name, source in code.items():
                if name.startswith("exercise-"):
                    run(REMEMBER_NAMES if name == "exercise-1" else FORGET_NEW_NAMES)
                outputs = run(source)
                printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
                if warned := "".join(output.text for output in outputs if output.get("name") == "stderr"):
                    warnings[name] = warned
                charts = [output.data[PLOTLY]["data"] for output in outputs if PLOTLY in output.get("data", ())]
                drawn += len(charts)
                if name in after:
                    run(f"printed, charts = {printed!r}, {charts!r}\n{after[name]}")
        finally:
            client.kc.stop_channels()

    announced = WARNINGS.get(path.stem, {})
    assert drawn and warnings.keys() == announced.keys(), warnings
    assert all(words in warnings[name] for name, words in announced.items()), warnings


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_has_narrow_code_and_a_folded_answer_to_each_exercise(path):
    notebook = nbformat.read(path, 4)
    code, text = code_of(notebook), "\n".join(cell.source for cell in notebook.cells)
    answers = [name for name in code if name.startswith("exercise-")]
    assert answers == [f"exercise-{number + 1}" for number in range(text.count("**Exercise"))]
    assert len(answers) == text.count("```python") >= 3
    assert [line for source in code.values() for line in source.splitlines() if len(line) > 75] == []
    assert f"(../notebooks/{path.name})" in (ROOT / "docs/lessons.md").read_text("utf-8")


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_stored_clean_and_calls_only_the_public_library(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert "widgets" not in notebook.metadata
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    code = code_of(notebook)
    if path.stem == "lesson-4-jagged-softmax":
        del code["kernel"]  # it is written in the library's inner language, as the lesson says
    source = "\n".join(code.values())
    assert re.findall(r"^ *(?:import|from) workbench.*", source, re.MULTILINE) == ["import workbench as wb"]
    assert not re.search(r"\._[a-z]", source)


@pytest.fixture
def needs(tmp_path, monkeypatch):
    """Stand in lessons that need these files of one model, and an empty cache."""

    def needs(*lessons):
        for number, files in enumerate(lessons):
            notebook = {"metadata": {"workbench": {"models": {MINILM: files}}}}
            (tmp_path / f"lesson-{number}.ipynb").write_text(json.dumps(notebook))

    monkeypatch.setattr("workbench.ui.notebooks.installed", tmp_path.glob)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return needs


@pytest.mark.hub
def test_fetch_says_the_size_first_downloads_once_and_then_works_offline(needs, tmp_path, capsys, monkeypatch):
    def cached():
        return list(tmp_path.glob("cache/*/snapshots/*/*.*"))

    needs(["vocab.txt"], ["vocab.txt", "config.json"])
    assert main(["fetch", "--dry-run"]) == 0
    foretold = capsys.readouterr().out
    assert not cached()
    assert main(["fetch"]) == 0
    assert capsys.readouterr().out.startswith(foretold)
    assert {file.name for file in cached()} == {"vocab.txt", "config.json"}
    size = size_text(sum(file.stat().st_size for file in cached()))
    assert f"{size} in all, of which {size} to download" in foretold

    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert main(["fetch"]) == 0
        assert f"{size}  in the cache\n" in capsys.readouterr().out


@pytest.mark.hub
def test_fetch_names_the_file_that_it_cannot_get(needs, capsys):
    needs(["absent.json"])
    assert main(["fetch"]) == 2
    assert f"Cannot fetch absent.json of {MINILM}" in capsys.readouterr().err

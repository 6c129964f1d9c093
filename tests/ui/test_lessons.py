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
from nbformat.v4 import new_code_cell

from workbench.cli import main
from workbench.hub.listing import listed_files
from workbench.ui.notebooks import files_of
from workbench.units import size_text

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
LESSONS = sorted(NOTEBOOKS.glob("lesson-*.ipynb"))
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FRESH_AND_QUICK = """
%reset -f
from workbench.measure import timing
timing.BUDGET_S, timing.SAMPLE_S = 0.0, 1e-6
"""
# For each lesson: smaller settings, what its experiment must find whatever the clock says, and its count of ✓ and ✕.
RUNS = {
    "lesson-1-padding": (
        "TEXTS, BATCH_SIZE, TYPICAL_WORDS, PADDINGS = 8, 2, 4, [0.0, 0.5]",
        """
assert report["jagged"].status == "match"
assert predicted["jagged"] > predicted["sorted"] > 1
assert abs(1 - 1 / predicted["jagged"] - report.inputs.padding) < 1e-6
assert measured.keys() == {"sorted", "jagged"}
assert len(curves.points) >= len(PADDINGS)
""",
        (0, 0),
    ),
    "lesson-2-bettertransformer": (
        "LAYERS, WIDTH = 2, 64",
        """
assert report["bettertransformer"].status == "match"
assert "_transformer_encoder_layer_fwd" in dict(tallies["converted"].most_common(12)).keys() - tallies["baseline"]
assert tallies["baseline"]["linear"] > tallies["converted"]["linear"] == 0
""",
        (1, 5),
    ),
    "lesson-3-beam-search": (
        'SENTENCES, BEAMS, NEW_TOKENS, BANNED = SENTENCES[:2], [1, 2], 6, [*BANNED, "habitation"]',
        """
assert report["onnx"].status == "match"
assert [banned[0] in tokens for tokens in (free, masked, worded)] == [True, False, False]
assert ["maison" in str(tokenizer.batch_decode(tokens)).lower() for tokens in (masked, worded)] == [True, False]
assert "▁" not in tokenizer.convert_ids_to_tokens(banned) and len(banned) == 2
assert reopened[0, 1] != free[0, 1] and reopened[1].equal(free[1])
assert all(-5 < score < 0 for row in scores for score in row)
""",
        (2, 0),
    ),
    "lesson-4-jagged-softmax": (
        "ROWS, SEGMENTS, ROUNDS = 300, [2, 200], 2",
        "assert [(len(offsets) - 1, int(offsets[-1])) for offsets in cuts] == [(2, 300), (200, 300)]",
        (4, 0),
    ),
    "lesson-5-tensorizer": (
        "",
        """
reached = [[max(row[:14]) > 1e-4, max(row[14:]) > 1e-4] for row in errors]
assert reached == [[False, False], [True, False], [True, True], [False, True]], reached
""",
        (6, 0),
    ),
    "lesson-6-benchmarks": (
        "TEXTS, TRIALS, ROUNDS, PAD_TO = TEXTS[:2], 2, 1, 16",
        'assert [result.status for result in report] == ["match", "match", "mismatch", "match"]',
        (0, 0),
    ),
    "lesson-7-int8": (
        "TEXTS, BITS = 40, [8, 5]",
        """
assert 1 > measures["mean cosine"][0] > measures["neighbours kept"][0] > measures["neighbours kept"][1]
assert trials[0].std() > 4 * trials[-1].std()
assert report[int8].status == "close" and report[int8].parity.int8_errors
""",
        (0, 0),
    ),
}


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
def test_a_lesson_runs_draws_and_finds_what_it_teaches(kernel, path):
    smaller, findings, marks = RUNS[path.stem]
    notebook = nbformat.read(path, 4)
    (settings,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    settings.source += f"\n{smaller}"
    notebook.cells = [new_code_cell(FRESH_AND_QUICK), *notebook.cells, new_code_cell(findings)]
    client = NotebookClient(notebook, km=kernel, timeout=600)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert any("application/vnd.plotly.v1+json" in output.get("data", ()) for output in outputs)
    printed = "".join(output.get("text", "") for output in outputs)
    assert (printed.count("✓"), printed.count("✕")) == marks


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_stored_clean_and_calls_only_the_public_library(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert "widgets" not in notebook.metadata
    assert not any(cell.outputs or cell.execution_count for cell in code)
    source = "\n".join(cell.source for cell in code)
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

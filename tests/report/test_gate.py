"""`--against` and `--strict`."""

import json
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

import workbench as wb
from workbench.cli import main
from workbench.records import Budget
from workbench.report import gate

TEXTS = "thanks\nthe soup was cold\n"


@pytest.fixture
def run(bert_folder, tmp_path, capsys):
    (tmp_path / "a.txt").write_text(TEXTS)

    def command(*options, model=bert_folder, inputs="a.txt"):
        code = main(["compare", str(model), "--inputs", str(tmp_path / inputs), *map(str, options)])
        return code, "".join(capsys.readouterr())

    return command


@pytest.mark.slow
def test_a_saved_run_is_the_standard_for_the_same_work_only(run, bert_folder, tmp_path):
    saved, moved = tmp_path / "run.json", shutil.copytree(bert_folder, tmp_path / "moved")
    assert run("--only", "jagged", "--json", saved)[0] == 0
    (tmp_path / "b.txt").write_text("\ufeff" + TEXTS, newline="\r\n", encoding="utf-8")
    code, printed = run("--against", saved, "--max-slowdown", 1000, model=moved, inputs="b.txt")
    assert code == 0 and "jagged is no worse" in printed and "onnx" not in printed

    (tmp_path / "c.txt").write_text("thanks\nthe soup was the\n")
    weights = load_file(moved / "model.safetensors")
    save_file(weights | {"classifier.bias": weights["classifier.bias"] + 1e-3}, moved / "model.safetensors")
    for cause, (code, printed) in {
        "its inputs differ": run("--against", saved, inputs="c.txt"),
        "its model differs": run("--against", saved, model=moved),
        "its batch_size is 32, and this run's is 1": run("--against", saved, "--batch-size", 1),
        "none of the chosen variants": run("--against", saved, "--only", "onnx"),
        "Give that with --against": run("--max-slowdown", 0.1),
    }.items():
        assert code == 2 and cause in printed and "Timing" not in printed

    data = json.loads(saved.read_text())
    data["results"][1]["speedup"] = 1e9
    saved.write_text(json.dumps(data))
    code, printed = run("--against", saved)
    assert code == 1 and "✕ jagged slowed from" in printed
    saved.write_text(json.dumps(data | {"fingerprint": None}))
    assert "no fingerprint" in run("--against", saved)[1]


def test_only_what_is_surely_worse_fails(bert_folder):
    report = replace(wb.compare(bert_folder, ["jagged"], ["thanks"]), starved=False)
    before = report["jagged"].updated(speedup=2.0, speedup_interval=(1.9, 2.1))

    def fails(starved=False, **changes):
        saved, now = (replace(report, results=(report["baseline"], r)) for r in (before, before.updated(**changes)))
        return any(line.fails for line in gate.against(saved, replace(now, starved=starved), 0.2))

    slower = {"speedup": 1.5, "speedup_interval": (1.4, 1.6)}
    assert fails(**slower) and not fails(starved=True, **slower)
    assert not fails(latency_ms=1e6) and not fails(speedup=1.6, speedup_interval=(1.3, 1.9))
    assert fails(status="close") and fails(status="unsupported") and fails(detoured=True)
    assert fails(quality=replace(before.quality, drop=0.03, interval=(0.01, 0.05)))
    assert not fails(quality=replace(before.quality, drop=0.01, interval=(0.0, 0.03)))
    for change in ({"detoured": True}, {"budget": Budget("misses", 9.0, 5, 5)}):
        assert gate.strictly(replace(report, results=(report["baseline"], before.updated(**change))))[0].fails


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--only", "onnx", "--dtype", "bfloat16"], "is unsupported"),
        (["--only", "jagged", "--budget-ms", 1e-6], "misses"),
    ],
)
def test_strict_changes_the_exit_code(run, options, cause):
    assert run(*options)[0] == 0
    code, printed = run(*options, "--strict")
    assert code == 1 and cause in printed.partition("--strict:")[2]

"""Planning memory, and the model that is kept between runs."""

import pytest
import torch
from small_models import encoder, ragged

import workbench as wb
from workbench.models import devices, loading
from workbench.runs import compare, memory
from workbench.runs.catalog import resolve
from workbench.runs.memory import Cached, MemoryPlan, ModelCache, run_on_model


def test_the_cache_keeps_a_model_until_its_folder_changes(tmp_path):
    encoder().save_pretrained(tmp_path)
    cache = ModelCache()

    def take():
        return run_on_model(
            Cached(str(tmp_path), cache), "cpu", "auto", None, lambda *_: None, lambda subject, _: subject
        )

    first = take()
    assert take() is first and cache.held_bytes > 0
    encoder(num_hidden_layers=1).save_pretrained(tmp_path)
    assert take().model.config.num_hidden_layers == 1
    cache.clear()
    assert cache.held_bytes == 0


@pytest.mark.parametrize(
    ("room_for", "statuses", "in_turn"),
    [(9, "match match match", False), (3.5, "match match match", True), (2.6, "match match unsupported", True)],
)
@pytest.mark.profiled
@pytest.mark.slow
def test_variants_run_one_at_a_time_if_only_that_fits(room_for, statuses, in_turn, bert_folder, monkeypatch):
    weights = 4 * wb.load(bert_folder, device="cpu").model.num_parameters()
    monkeypatch.setattr(memory, "free_bytes", lambda device: int(room_for * weights))
    report = wb.compare(bert_folder, inputs=["thanks", "the soup"], batch_size=1, device="cpu")
    assert " ".join(result.status for result in report.results[1:]) == statuses
    assert all(result.speedup and result.operators for result in report if result.kept_parity)
    assert any("one at a time" in note for note in report.notes) == in_turn != report.interleaved
    assert report["onnx"].kept_parity or "is free" in report["onnx"].reason


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(tmp_path):
    encoder().config.__class__(hidden_size=2**16, num_attention_heads=16, num_hidden_layers=99).save_pretrained(
        tmp_path
    )
    with pytest.raises(wb.WorkbenchError, match=r"needs about [\d.]+ GB on cpu"):
        wb.compare(tmp_path, device="cpu")


def test_a_gpu_run_needs_room_on_the_host_and_for_float32_copies(bert_folder, monkeypatch):
    half = 2 * wb.load(bert_folder, device="cpu").model.num_parameters()
    free = {"cuda": 4 * half, "cpu": half // 2}
    monkeypatch.setattr(memory, "choose_device", torch.device)
    monkeypatch.setattr(memory, "free_bytes", lambda device: free[device.type])
    with pytest.raises(wb.WorkbenchError, match=r"To be loaded, .* on cpu"):
        memory.plan_memory(bert_folder, "cuda", "auto", resolve(["jagged"]))
    free["cpu"] = half
    with pytest.raises(wb.WorkbenchError, match=r"With any of its variants, .* on cuda"):
        memory.plan_memory(bert_folder, "cuda", "auto", resolve(["jagged"]))
    free["cuda"] = 7 * half
    assert memory.plan_memory(bert_folder, "cuda", "auto", resolve(["jagged"])) == memory.MemoryPlan()


@pytest.fixture
def overflowing(bert_folder, tmp_path, monkeypatch):
    """A checkpoint that overflows float16 on long texts only, where `auto` is float16, as on a GPU."""

    def choose_dtype(name, device):
        return devices.choose_dtype("float16" if name == "auto" else name, device)

    for module in (loading, memory):
        monkeypatch.setattr(module, "choose_dtype", choose_dtype)
    subject = wb.load(bert_folder, device="cpu", dtype="float32")
    subject.model.bert.embeddings.position_embeddings.weight[9:, 0] = 1e5
    for part in (subject.model, subject.processor):
        part.save_pretrained(tmp_path)
    return str(tmp_path)


def test_the_second_attempt_in_float32_is_planned_anew(overflowing, monkeypatch):
    planned = []
    monkeypatch.setattr(compare, "plan_memory", lambda *given, **more: planned.append(given[2]) or MemoryPlan())
    report = wb.compare(overflowing, ["jagged"], ["the soup " * 9], device="cpu")
    assert (planned, report.dtype, report.notes[0]) == (["auto", "float32"], "float32", loading.OVERFLOW_NOTE)


def test_the_second_attempt_still_has_the_inputs_of_an_iterator(overflowing):
    report = wb.compare(overflowing, [], iter(["the soup " * 9]), device="cpu")
    assert (report.dtype, report.inputs.count) == ("float32", 1)


@pytest.mark.parametrize("found", ["as it loads", "in the run"])
def test_a_cached_model_overflows_once(overflowing, found, monkeypatch):
    loads, read, cache = [], loading._read_model, ModelCache()
    monkeypatch.setattr(loading, "_read_model", lambda *given, **more: loads.append(given[1]) or read(*given, **more))
    monkeypatch.setattr(loading, "_overflows", lambda model: found == "as it loads")
    for _ in range(2):
        report = wb.compare(Cached(overflowing, cache), [], ["the soup " * 9], device="cpu")
        assert report.dtype == "float32" and report.notes.count(loading.OVERFLOW_NOTE) == 1
    assert loads == [torch.float16, torch.float32]
    assert wb.load(overflowing, device="cpu").dtype == (torch.float32 if found == "as it loads" else torch.float16)
    with pytest.raises(wb.WorkbenchError, match="Use float32"):
        wb.compare(overflowing, [], ["the soup " * 9], device="cpu", dtype="float16")


def test_a_model_on_mps_is_measured_on_the_cpu_and_the_report_says_so(monkeypatch):
    """The model only claims to be there. Any copy of it does not."""
    model = encoder(num_hidden_layers=1)
    batch = ragged(model)
    monkeypatch.setattr(type(model), "device", property(lambda m: torch.device("mps:0" if m is model else "cpu")))
    report = wb.compare(model, ["bettertransformer"], batch)
    assert report.device == "cpu" and report["bettertransformer"].status == "match"
    assert sum("on mps" in note and "on the CPU" in note for note in report.notes) == 1
    with pytest.raises(wb.WorkbenchError, match="not on mps"):
        wb.compare(model, [], batch, device="mps")

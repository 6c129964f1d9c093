"""Many inputs, little memory, long use, and what must never leak or be left behind."""

import gc
import itertools
import pickle
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from mock_hub import TOKEN, mock_hub
from small_models import encoder, generator, ragged, word_tokenizer

import workbench as wb
from workbench.cli import main
from workbench.files import staged
from workbench.measure import agreement, noise, reference, timing
from workbench.models.media_files import read_audio
from workbench.models.reading import Inputs
from workbench.models.sampling import across_lengths
from workbench.study import room
from workbench.study.catalog import resolve


def test_a_sample_is_seeded_spans_the_lengths_and_has_the_longest():
    lengths = np.random.default_rng(1).integers(1, 500, 20_000).tolist()
    lengths[77] = 900
    sample = across_lengths(lengths, 200)
    assert sample == across_lengths(lengths, 200) == sorted(set(sample)) and len(sample) == 200 and 77 in sample
    assert np.abs(np.histogram([lengths[i] for i in sample], 5, (0, 500))[0] - 40).max() <= 4


def test_many_texts_are_sampled_and_the_time_is_told_first(bert_folder, capsys):
    texts = ["the soup " * (1 + i % 9) for i in range(20_000)]
    texts[12_345] = "the soup " * 30

    def wrong_when_long(model):
        model.bert.embeddings.position_embeddings.weight[40:] = 0
        return model

    report = wb.compare(bert_folder, [wrong_when_long], Inputs(texts, ["0"] * len(texts)), batch_size=250, device="cpu")
    assert (report.inputs.count, report.inputs.given) == (1000, 20_000)
    assert "1,000 of 20,000 inputs were checked" in report.notes[0]
    assert "Checking 1,000 of 20,000 inputs will take" in capsys.readouterr().err
    assert "on input 12346" in report.results[1].reason and report.results[1].parity.heat_map.row == 12_345
    assert wb.compare(bert_folder, [], texts[:1100], batch_size=550, sample="all", device="cpu").inputs.count == 1100


def test_later_batches_are_run_once_and_not_kept(monkeypatch, bert_folder):
    monkeypatch.setattr(reference, "KEPT_BYTES", 1)
    subject, calls, held = wb.load(bert_folder, device="cpu"), [], []
    subject.model.register_forward_hook(lambda *_: calls.append(1))
    monkeypatch.setattr(reference.Reference, "__del__", lambda self: held.append(len(self._held)), raising=False)

    def late(name, fault):
        def optimize(model):
            model._forward_hooks.clear()
            return lambda **batch: fault(model(**batch)) if batch["input_ids"].shape[1] > 9 else model(**batch)

        optimize.__name__ = name
        return optimize

    def watch(progress):
        seen.setdefault(progress.message, (len(calls), progress.report))

    texts, seen = Inputs(["thanks"] * 11 + ["the soup " * 9], ["0"] * 12), {}
    variants = [
        late("same", lambda out: out),
        late("off", lambda out: out.logits * torch.nan),
        late("raises", lambda out: 1 / 0),
    ]
    report = wb.compare(subject, variants, texts, batch_size=1, watch=watch)
    assert [result.status for result in report] == ["match", "match", "mismatch", "failed"]
    assert report["same"].score == report["baseline"].score and report["same"].score is not None
    assert seen["Timing"][0] - seen["Checking batch 2 of 12"][0] <= 11 + 2 * 3  # and to look inside the worst
    assert "only the first 1 of 12 batches" in seen["Checking batch 2 of 12"][1].notes[-1]
    gc.collect()
    assert held[-1] == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"inputs": itertools.repeat("a")}, "2,000,000 inputs at most"),
        ({"inputs": ["a", "b" * 10_000_001]}, "Input 2 has 10,000,001 characters"),
        ({"sample": 0}, "sample must be"),
    ],
)
def test_past_a_limit(bert_folder, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        wb.compare(bert_folder, **arguments)


def test_a_report_of_long_inputs_and_many_outputs_stays_small(tmp_path):
    model = encoder(num_hidden_layers=24, max_position_embeddings=400, hidden_size=12)
    long = wb.compare(model, ["jagged"], ragged(model, [400] * 3))
    assert len(long["jagged"].parity.heat_map.tokens) == 256
    subject = wb.load(generator("gpt2"), word_tokenizer())
    many = wb.compare(subject, ["jagged"], ["$ <"] * 600, batch_size=600, sample="all", generate={"max_new_tokens": 2})
    assert "600 of 600" in many["jagged"].parity.agreement.text and len(many["jagged"].parity.texts) == 200
    assert all(report.save(tmp_path / "run.json").stat().st_size < 2e6 / 8 for report in (long, many))  # 8 variants fit


@pytest.mark.parametrize(
    ("room_for", "statuses", "in_turn"),
    [(9, "match match match", False), (3.5, "match match match", True), (2, "match match unsupported", False)],
)
def test_variants_run_one_at_a_time_if_only_that_fits(room_for, statuses, in_turn, bert_folder, monkeypatch):
    weights = 4 * wb.load(bert_folder, device="cpu").model.num_parameters()
    monkeypatch.setattr(room, "free_bytes", lambda device: int(room_for * weights))
    report = wb.compare(bert_folder, inputs=["thanks", "the soup"], batch_size=1, device="cpu")
    assert " ".join(result.status for result in report.results[1:]) == statuses
    assert all(result.speedup and result.operators for result in report if result.kept_parity)
    assert any("one at a time" in note for note in report.notes) == in_turn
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
    monkeypatch.setattr(room, "choose_device", torch.device)
    monkeypatch.setattr(room, "free_bytes", lambda device: free[device.type])
    with pytest.raises(wb.WorkbenchError, match=r"To be loaded, .* on cpu"):
        room.plan(bert_folder, "cuda", "auto", resolve(["jagged"]))
    free["cpu"] = half
    with pytest.raises(wb.WorkbenchError, match=r"With any of its variants, .* on cuda"):
        room.plan(bert_folder, "cuda", "auto", resolve(["jagged"]))
    free["cuda"] = 6 * half
    assert room.plan(bert_folder, "cuda", "auto", resolve(["jagged"])) == room.Plan()


def test_of_many_embeddings_only_some_are_kept_and_all_are_checked(monkeypatch):
    monkeypatch.setattr(agreement, "MOST_NEIGHBOURS", 5)
    model = encoder(num_hidden_layers=1)

    def wrong_on_short_rows(model):
        return lambda **batch: (
            model(**batch).last_hidden_state * (batch["attention_mask"].sum(1) - 1).sign()[:, None, None]
        )

    inputs = ragged(model, [4] * 17 + [1, 4, 4])
    model.pooler = None
    parity = wb.compare(model, [wrong_on_short_rows], inputs, batch_size=3).results[1].parity
    assert parity.agreement.value == 0 and parity.ranking.text.endswith("5 of 5 searches")


def test_a_known_slowing_is_measured_on_a_drifting_clock(monkeypatch):
    now, draws = [0.0], np.random.default_rng(0)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def spend(seconds):
        now[0] += seconds * (1 + now[0] / 20) * draws.lognormal(0, 0.05)  # the machine slows as it warms

    def slowed(model):
        model.register_forward_hook(lambda *_: spend(0.07))
        return model

    model = encoder(num_hidden_layers=1)
    model.register_forward_hook(lambda *_: spend(0.1))
    monkeypatch.setattr(timing, "BUDGET_S", 30)
    report = wb.compare(model, [slowed], ragged(model))
    assert 1 / report["slowed"].speedup == pytest.approx(1.7, rel=0.1) and "slowed is slower" in report.verdict


def test_a_noisy_run_says_so(monkeypatch):
    assert noise.Noise().note([10, 10.2, 9.9, 30]) and not noise.Noise().note([10, 10.2, 9.9, 10.1, 30])
    ticks = itertools.count(step=1e4)
    monkeypatch.setattr(noise, "_others_s", lambda: next(ticks))
    monkeypatch.setattr(noise, "LEAST_S", 0)
    report = wb.compare(encoder(), ["jagged"])
    assert report.noisy and "The run was noisy" in report.verdict and "other processes took" in report.notes[-1]


def test_a_stall_in_a_variant_is_noise_only_if_it_blurs_the_median():
    steady, stalled = [10.0] * 8, [3.0] * 7 + [7.5]
    assert "within a factor of 2.5" in noise.Noise().note(steady, steady, stalled)
    assert noise.Noise().note(steady * 2, stalled + [3.0] * 8, []) is None


def test_runs_leave_no_tensors_threads_files_or_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def state():
        gc.collect()
        tensors = sum(issubclass(type(found), torch.Tensor) for found in gc.get_objects())
        return tensors, threading.active_count(), list(tmp_path.iterdir())

    def settings():
        flags = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32, torch.is_grad_enabled()
        return torch.get_num_threads(), flags, torch.get_default_dtype(), torch.get_rng_state().tolist()

    models, states = [encoder(kind, num_hidden_layers=1) for kind in ("bert", "distilbert")], []
    with torch.enable_grad():
        before = settings()
        for model in models * 2:
            wb.compare(model, inputs=ragged(model), threads=torch.get_num_threads() + 1)
            states.append(state())
            assert settings() == before
    assert states[1] == states[2] == states[3]


def test_ctrl_c_in_a_comparison_leaves_nothing(bert_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    seen = []

    def interrupted(*_):
        seen.extend(tmp_path.rglob("*.onnx"))
        raise KeyboardInterrupt

    monkeypatch.setattr(timing.Lane, "warm_up", lambda *_: 1.0)
    monkeypatch.setattr(timing.Lane, "sample", interrupted)
    assert main(["compare", bert_folder, "--only", "onnx", "--json", str(tmp_path / "run.json")]) == 130
    gc.collect()
    assert seen and not list(tmp_path.iterdir())


def test_an_interrupt_between_a_files_parts_does_not_mix_old_and_new(tmp_path, monkeypatch):
    def write(text):
        with staged(tmp_path / "m.onnx") as draft:
            for file in (draft, draft.with_suffix(".onnx.data")):
                file.write_text(text)

    write("old")
    replace, moves = type(tmp_path).replace, itertools.count()

    def interrupted(source, target):
        if next(moves) == 1:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(type(tmp_path), "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write("new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new", "new"]


def test_an_interrupt_leaves_the_old_report_and_no_draft(tmp_path, monkeypatch):
    report, path = wb.compare(encoder(), []), tmp_path / "run.json"
    before = report.save(path).read_bytes()

    def interrupted(self, text, **_):
        self.write_bytes(text[:20].encode())
        raise KeyboardInterrupt

    monkeypatch.setattr(type(path), "write_text", interrupted)
    with pytest.raises(KeyboardInterrupt):
        report.save(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_weights_are_never_unpickled_freely(tmp_path):
    encoder().config.save_pretrained(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(tmp_path / "sprung"), 2))
    with pytest.raises(wb.WorkbenchError, match="Cannot load"):
        wb.load(tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_a_hub_token_is_never_printed_or_saved(bert_folder, tmp_path, monkeypatch, capsys):
    files = [tmp_path / "run.json", tmp_path / "run.html"]
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        for name in ("acme/bert", "acme/refused"):
            hub.models[name] = {file.name: file.read_bytes() for file in Path(bert_folder).iterdir()}
        assert main(["compare", "acme/bert", "--only", "onnx", "--json", str(files[0]), "--html", str(files[1])]) == 0
        hub.refused.append("model.safetensors")
        assert [main(["compare", name]) for name in ("acme/refused", "acme/typo")] == [2, 2]
        main(["doctor"])
    assert f"Bearer {TOKEN}" in hub.credentials
    assert TOKEN not in "".join([*capsys.readouterr(), *(file.read_text(encoding="utf-8") for file in files)])


def test_files_past_a_limit(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(2_100_000_000)
    soundfile.write(tmp_path / "a.wav", np.zeros(13 * 3600), 1)
    with pytest.raises(ValueError, match=r"2\.1 GB, and the limit is 2"):
        wb.read_inputs(tmp_path / "a.txt")
    with pytest.raises(ValueError, match="13 hours, and the limit is 12"):
        read_audio(tmp_path / "a.wav", 16000)

"""What every kind of run shares: building, checking, timing, checking again, and noticing noise."""

import itertools
import sys
import time
import weakref

import pytest
import torch
from small_models import encoder, generator, ragged

import workbench as wb
from workbench.runs.memory import MemoryPlan


@pytest.mark.parametrize("generates", [False, True])
def test_an_answer_that_goes_stale_is_caught_after_the_timing(generates):
    def keyed_by_shape(model):
        cache, name = {}, "generate" if generates else "forward"
        run = getattr(model, name)
        setattr(model, name, lambda **call: cache.setdefault(call["input_ids"].shape, run(**call)))
        return model

    model = generator("gpt2") if generates else encoder()
    report = wb.compare(model, [keyed_by_shape], generate={"max_new_tokens": 4} if generates else None)
    assert report["keyed_by_shape"].status == "mismatch" and "right at first" in report["keyed_by_shape"].reason
    assert report.winner is None


@pytest.mark.slow
def test_a_variant_that_runs_out_of_memory_in_the_benchmark_lets_go_of_it():
    held, alive = [], []

    def greedy(model):
        def run(**batch):
            scratch = torch.ones(8)
            if alive:
                held.append(weakref.ref(scratch))
                raise torch.OutOfMemoryError("out of memory")
            return model(**batch)

        return run

    def watch(progress):
        if progress.message.startswith("Timing"):
            alive.append([ref for ref in held if ref() is not None])

    report = wb.compare(encoder(), [greedy, "jagged"], watch=watch)
    assert (report["greedy"].status, report["jagged"].status) == ("failed", "match") and report["jagged"].speedup
    assert held and not any(alive)


@pytest.mark.slow
def test_one_failure_never_stops_the_others():
    def out_of_memory(model):
        raise torch.OutOfMemoryError("out of memory")

    def fails_later(model):
        calls = iter(range(3))
        return lambda **inputs: (next(calls), model(**inputs))[1]

    report = wb.compare(encoder(), [out_of_memory, lambda model: None, fails_later, lambda model: model, "jagged"])
    assert [result.status for result in report.results[1:]] == ["failed", "failed", "failed", "match", "match"]
    assert "out of memory" in report["out_of_memory"].reason
    assert "must return the model" in report["<lambda>"].reason
    assert report["<lambda> 2"].parity.max_abs == 0


@pytest.mark.parametrize("calls_before", range(12))
@pytest.mark.profiled
def test_a_variant_that_exits_at_any_step_fails_alone(calls_before):
    def exits(model):
        calls = itertools.count(1)

        def run(**batch):
            return model(**batch) if "output_hidden_states" in batch or next(calls) < calls_before else sys.exit("gone")

        return run if calls_before else sys.exit("gone")

    model = encoder(num_hidden_layers=1)
    _, exited, jagged = report = wb.compare(model, [exits, "jagged"], ragged(model, (5, 5)))
    assert "SystemExit: gone" in f"{exited.reason} {report.notes}" and jagged.speedup
    assert exited.status == ("failed" if calls_before < 11 else "match")  # the last call is the profiler's


def test_variants_that_ran_one_at_a_time_are_paired_with_their_own_rounds(monkeypatch):
    now, slowing = [0.0], [1.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr("workbench.runs.compare.plan_memory", lambda *_, **__: MemoryPlan(one_at_a_time=True))

    def spend(module, *_):
        now[0] += getattr(module, "seconds", 0.4) * slowing[0]

    def twice_as_fast(model):
        model.seconds = 0.2
        return model

    def four_times(model):
        model.seconds, slowing[0] = 0.1, 2.0  # from here on the machine is slower, and both variants take 0.2 s
        return model

    model = encoder(num_hidden_layers=1)
    model.register_forward_hook(spend)
    report = wb.compare(model, [twice_as_fast, four_times], ragged(model))
    assert [result.speedup for result in report] == pytest.approx([1, 2, 4])
    assert report.winner.name == "four_times" and "not measurably slower" not in report.verdict


@pytest.mark.parametrize(("rows", "buffers"), [(1, 1), (2, 3)])
def test_an_answer_that_a_later_call_overwrites_is_a_mismatch(rows, buffers):
    def in_turns(model):
        ring = itertools.cycle(torch.empty(buffers, rows, 2))
        return lambda **batch: next(ring).copy_(model(**batch).logits)

    model = encoder(head="SequenceClassification", num_hidden_layers=1)
    result = wb.compare(model, [in_turns], ragged(model, [5] * rows))["in_turns"]
    assert result.status == "mismatch" and "A later call overwrites" in result.reason

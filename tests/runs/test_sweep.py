import re
import threading

import pytest
import torch
from architectures import build
from small_models import encoder, generator

import workbench as wb
from workbench.data.shaping import row_lengths
from workbench.optimizations.packed.override import Reads
from workbench.report import sweep_figure


@pytest.mark.parametrize("size", [1, 2, 7, 32])
@pytest.mark.parametrize("padding", [0, 0.1, 0.5, 0.9])
def test_rows_leave_the_padding_that_was_asked_for(size, padding):
    lengths = row_lengths(size, 40, padding)
    assert len(lengths) == size and 1 <= min(lengths) <= max(lengths) <= 40
    assert sum(lengths) == round(size * 40 * (1 - padding))
    assert max(lengths) == 40 or size * 40 * (1 - padding) < 40 + 2 * size


@pytest.fixture
def variants_are_faster(monkeypatch):
    """A call takes 10 ms by this clock, or the less that a variant puts in the list."""
    taken = []

    def timed(call, device):
        taken[:] = [10.0]
        return call(), taken[-1], None

    monkeypatch.setattr("workbench.measure.timing.timed", timed)
    monkeypatch.setattr("workbench.measure.timing.noise.LEAST_S", float("inf"))
    return taken


@pytest.mark.slow
def test_parity_is_checked_at_every_point(bert_folder, variants_are_faster):
    shapes, counts = set(), []

    def no_mask(model):
        def run(input_ids, attention_mask):
            shapes.add((*input_ids.shape, int(attention_mask.sum())))
            variants_are_faster.append(2.0)
            return model(input_ids)

        return run

    axes = {"batch_size": [4, 1], "length": [10, 20], "padding": [0, 0.5]}
    curves = wb.sweep(bert_folder, ["jagged", no_mask], **axes, watch=lambda so_far: counts.append(len(so_far)))
    assert counts == list(range(1, 9)) and curves.complete
    assert shapes >= {(b, n, b * n // half) for b in (1, 4) for n in (10, 20) for half in (1, 2)}
    for point in curves:
        assert point["jagged"].status == "match"
        assert point["no_mask"].status == ("mismatch" if point.padding else "match")
        assert point.winner == ("baseline" if point.padding else "no_mask")
        assert point["jagged"].throughput == pytest.approx(1e3 * point.batch_size / point["jagged"].latency_ms)
    assert "no_mask changes the answers at 4" in curves.verdict and "✕ mismatch" in repr(curves)

    figure = sweep_figure.curves_figure(curves, (4, 10, 0.5))
    along_padding = [trace for trace in figure.data if trace.xaxis == "x3" and trace.name == "no_mask"]
    points = sorted((p for p in curves if p.shape[:2] == (4, 10)), key=lambda point: point.padding)
    assert along_padding[0].y == tuple(point["no_mask"].latency_ms for point in points)
    assert along_padding[0].marker.symbol[1] == "x"
    assert (
        sum("✕ no_mask" in cell for row in sweep_figure.map_figure(curves, (4, 10, 0.5)).data[0].text for cell in row)
        == 4
    )


@pytest.mark.parametrize(
    ("rows", "flips", "status", "wins"), [(80, 8, "mismatch", 0), (80, 0, "close", 2), (9, 0, "close", 0)]
)
def test_quality_is_judged_once_on_the_inputs_as_compare_judges_it(
    variants_are_faster, tmp_path, rows, flips, status, wins
):
    @wb.lossy
    def rounded(model):
        def run(**batch):
            variants_are_faster.append(2.0)
            is_flipped = batch["input_ids"][:, :1] >= 4 + rows - flips  # no point's rows start with such a token
            return model(**batch).logits * torch.where(is_flipped, -1, 1.01)

        return run

    model, inputs = (
        encoder(head="SequenceClassification"),
        {"input_ids": torch.arange(4, 4 + rows)[:, None].repeat(1, 3)},
    )
    curves = wb.sweep(model, [rounded], inputs, batch_size=[1, 2], length=4, padding=0)
    compared = wb.compare(model, [rounded], inputs)["rounded"]
    assert [(p["rounded"].status, p["rounded"].quality) for p in curves] == [(status, compared.quality)] * 2
    assert sum(point.winner == "rounded" for point in curves) == wins
    assert ("or is within the quality limit, at every point" in curves.verdict) == bool(wins)
    assert ("about 60 would do" in curves.verdict) == (rows == 9)
    assert wb.Curves.load(curves.save(tmp_path / "sweep.json")) == curves


def test_stop_keeps_the_points_so_far():
    stop = threading.Event()
    curves = wb.sweep(encoder(), ["jagged"], watch=lambda so_far: len(so_far) == 2 and stop.set(), stop=stop)
    assert (len(curves), len(curves.planned), curves.complete) == (2, 18, False)


@pytest.mark.slow
def test_generators_and_images():
    curves = wb.sweep(generator("llama"), ["jagged"], length=[6, 9], generate={"max_new_tokens": 2})
    assert [point["jagged"].status for point in curves] == ["match"] * 2
    curves = wb.sweep(build("vit"), ["bettertransformer", "jagged"], batch_size=[1, 6])
    assert [point.shape for point in curves] == [(1, None, None), (6, None, None)]
    assert [point["jagged"].status for point in curves] == ["match"] * 2
    assert sweep_figure.curves_figure(curves, max(curves.planned)).data[0].x == (1, 6)


def test_a_point_that_does_not_fit_fails_alone():
    def limited(module, args):
        if len(args[0]) > 2:
            raise torch.OutOfMemoryError("out of memory")

    model = encoder()
    model.encoder.register_forward_pre_hook(limited)
    assert [point.winner for point in wb.sweep(model, [], batch_size=[2, 3], length=8)] == ["baseline", None]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"padding": [70]}, "such as 0.7"),
        ({"batch_size": []}, "batch_size must list"),
        ({"length": "8"}, "length must list"),
        ({"length": [81]}, "at most 80"),
        ({"batch_size": range(1, 40), "length": range(1, 40)}, "1,521 points"),
    ],
)
def test_bad_axes(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        wb.sweep(encoder(), **arguments)


def test_a_point_says_what_ran_and_a_fallback_is_not_the_variants_time():
    def reads_padding(model):
        model = wb.jagged.substitute(model)
        model.forward.reads = Reads.ALL
        return model

    with pytest.warns(UserWarning, match="falling back"):
        curves = wb.sweep(encoder(), [reads_padding], batch_size=[2, 3], length=8, padding=[0, 0.5])
    for point in curves:
        result = point["reads_padding"]
        assert result.detoured == ("fell back" in result.ran) == bool(point.padding)
        assert result.speedup_interval and (point.winner == "baseline" or not point.padding)
    assert "reads_padding fell back to the original at 2 of 4 points" in curves.verdict
    assert repr(curves).count("(fell back)") == 2 and len(re.findall(r"–[\d.]+×", repr(curves))) == 2
    along_padding = [
        line for line in sweep_figure.curves_figure(curves, max(curves.planned)).data if line.xaxis == "x2"
    ]
    assert [line.x for line in along_padding] == [(0, 0.5), (0,)]


def test_an_answer_that_goes_stale_is_caught_at_a_point():
    def keyed_by_shape(model):
        answers = {}
        return lambda **batch: answers.setdefault(batch["input_ids"].shape, model(**batch))

    (point,) = wb.sweep(encoder(), [keyed_by_shape], batch_size=3, length=8)
    assert "right at first" in point["keyed_by_shape"].reason and point.winner == "baseline"

"""Chat models in a comparison, and the speed of a generator's tokens."""

import json

import pytest
from small_models import generator
from small_tokenizers import roberta

import workbench as wb
from workbench.cli import main
from workbench.data.calibration import calibration_batches
from workbench.data.inputs import prepare
from workbench.measure import timing
from workbench.runs import model_measurement

TEMPLATE = (
    "<s>{% for m in messages %}{{ raise_exception('No such role') if m.role == 'nobody' }}"
    "{{ m.role }}: {{ m.content }}</s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
ASK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is the soup cold?"}]


@pytest.fixture(scope="module")
def subject():
    tokenizer, model = roberta(chat_template=TEMPLATE), generator("llama")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return wb.load(model, tokenizer)


def prompts(subject, inputs, max_length=None, **options):
    workload = prepare(subject, inputs, 1, max_length, **options)
    return [subject.tokenizer.decode(batch["input_ids"][0]) for batch in workload.batches], " ".join(workload.notes)


def test_messages_and_texts_go_through_the_template_once(subject):
    whole, ready = "<s>system: Be brief.</s>user: Is the soup cold?</s>assistant:", "<s>user: Hi</s>assistant:"
    begun = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, {"role": "assistant", "content": "Well"}]
    found, notes = prompts(subject, [ASK, "Hi", ready, begun])
    assert found == [whole, ready, ready, f"{ready} Well"]
    assert "chat_template=False" in notes and "1 of 4 inputs were in the chat template already" in notes
    assert prompts(subject, ASK, chat_template=False) == ([whole], "")
    assert prompts(subject, ["Hi"], chat_template=False)[0] == ["<s>Hi</s>"]
    (cut,), notes = prompts(subject, [ASK], 12)
    assert whole.endswith(cut) and "their last 12 tokens" in notes


def test_calibration_is_in_the_template(subject):
    assert subject.tokenizer.decode(calibration_batches(subject)[0]["input_ids"][0]).endswith("assistant:")


@pytest.mark.parametrize("row", [lambda m: m, lambda m: {"id": "first", "messages": m}])
def test_conversations_in_json_lines(tmp_path, row):
    rows = [ASK, [dict(reversed(ASK[1].items()))]]
    (tmp_path / "a.jsonl").write_text("\ufeff" + "".join(f"{json.dumps(row(m))}\r\n" for m in rows), newline="")
    assert wb.read_inputs(tmp_path / "a.jsonl") == rows


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([[{"from": "human", "value": "Hi"}]], {}, "needs a role and a text as content, and input 1"),
        ([[{"role": "user", "content": [{"type": "image"}]}]], {}, "needs a role and a text"),
        (["Hi", [{"role": "nobody", "content": "Hi"}]], {}, r"template fails on input 2 .*No such role"),
        (["Hi", ASK], {"chat_template": False}, "Give one kind"),
        (["Hi"], {"chat_template": "no"}, "True or False"),
        ([[]], {}, "takes texts or lists of messages"),
    ],
)
def test_bad_inputs(subject, inputs, options, message):
    with pytest.raises(ValueError, match=message):
        wb.compare(subject, [], inputs, **options)


def test_messages_need_a_template(bert_folder):
    with pytest.raises(ValueError, match="has no chat template"):
        wb.compare(bert_folder, [], [ASK])


@pytest.mark.slow
def test_the_speed_of_tokens(subject, monkeypatch, tmp_path):
    def deaf(model):
        own = model.generate
        model.generate = lambda input_ids, attention_mask, **_: own(
            input_ids, attention_mask=attention_mask, **settings
        )
        return model

    for module, ms in ((timing, 50.0), (model_measurement, 7.0)):
        monkeypatch.setattr(module, "timed", lambda call, _, ms=ms: (call(), ms, None))
    settings = {"max_new_tokens": 4, "min_new_tokens": 4}
    report = wb.compare(subject, ["onnx", deaf], [ASK, ASK[1:], ASK], generate=settings, batch_size=2)
    assert [result.status for result in report] == ["match"] * 3 and repr(ASK) in report.code
    found = [(r.tokens_per_s, r.first_token_ms) for r in wb.Report.load(report.save(tmp_path / "run.json"))]
    assert found == [(120, 7), (120, 7), (120, None)]  # 12 tokens in two calls of 50 ms
    assert "New tokens/s" in repr(report) and "First token" in repr(report)


def test_turning_it_off_on_the_command_line(subject, tmp_path):
    for part in (subject.model, subject.tokenizer):
        part.save_pretrained(tmp_path)
    (tmp_path / "a.txt").write_text("Hi")
    options = ["--inputs", str(tmp_path / "a.txt"), "--json", str(tmp_path / "run.json"), "--max-new-tokens", "2"]
    assert main(["compare", str(tmp_path), "--only", "compile", "--no-chat-template", *options]) == 0
    report = wb.Report.load(tmp_path / "run.json")
    assert "was not applied" in repr(report) and "chat_template=False" in report.code


def test_a_message_that_the_template_drops_is_refused(subject, monkeypatch):
    mistyped = [[{"role": "User", "content": "Hi"}]]
    assert "User: Hi" in prompts(subject, mistyped)[0][0]
    monkeypatch.setattr(
        subject.tokenizer, "chat_template", TEMPLATE.replace("messages", "messages if m.role == 'user'")
    )
    with pytest.raises(ValueError, match="drops the message of input 1 that has the role 'User'"):
        prompts(subject, mistyped)

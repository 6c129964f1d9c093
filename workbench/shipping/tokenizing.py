"""A transformers tokenizer, with all that we put around a text, as one that the `tokenizers` package runs alone."""

from typing import Any

from tokenizers import Tokenizer, decoders

from workbench.data import chat
from workbench.data.inputs import prepare
from workbench.data.preprocessing import UNLIMITED, token_limit
from workbench.errors import BadArgument, Unsupported
from workbench.hub.reading import quiet
from workbench.models.loading import Subject
from workbench.models.loading.sentences import CROSS_ENCODER
from workbench.runtime.chat import ChatTemplate
from workbench.shipping import marian
from workbench.shipping.marian import ADVICE

_PROBES = ("The Café is OPEN,  isn't it?", "Straße № 7: 東京 ﬁn\t½", " Thanks!\n")
_SYSTEM = {"role": "system", "content": "Be brief."}
_TURNS = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), _PROBES, strict=True)]
_MOST_WORDS = 10_000  # of the text that shows where inputs are cut
# transformers' `clean_up_tokenization_spaces` takes out the spaces of these.
SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def plain_tokenizer(tokenizer: Any) -> Tokenizer:
    """With no padding or truncation, and decoding as the original does."""
    if is_marian(tokenizer):
        plain = marian.converted(tokenizer)
    elif hasattr(tokenizer, "backend_tokenizer"):
        plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    else:
        raise Unsupported(
            f"{type(tokenizer).__name__} has no tokenizer.json, which it takes to run without transformers. {ADVICE}"
        )
    plain.no_padding()
    plain.no_truncation()
    plain.encode_special_tokens = tokenizer.split_special_tokens  # tokenizer.json does not keep this
    ids = plain.encode("a . a , a ? a ! a", add_special_tokens=False).ids
    with quiet():
        cleans_up = plain.decode(ids) != tokenizer.decode(ids, skip_special_tokens=True)
    if plain.decoder and cleans_up:
        joined = (decoders.Replace(text, text.strip()) for text in SPACED)
        plain.decoder = decoders.Sequence([plain.decoder, decoders.Fuse(), *joined])
    return plain


def is_marian(tokenizer: Any) -> bool:
    return type(tokenizer).__name__ == "MarianTokenizer"


def text_reading(
    subject: Subject, max_length: int | None, chat_template: bool, longest: int | None
) -> tuple[Tokenizer, dict[str, Any], list[str]]:
    """The tokenizer, the pipeline's settings that go with it, and notes. They have given our batches on a probe.

    `longest` is a limit on an input's tokens beside the model's own and the user's.
    """
    own, config = subject.sentences.tokenizer(subject.tokenizer), subject.model.config
    tokenizer, notes = plain_tokenizer(own), [marian.NOTE] * is_marian(own)
    settings: dict[str, Any] = {"prefix": subject.sentences.prompt, "add_special_tokens": True}
    settings |= {"chat_template": None} if subject.task.generates else {"batched": True}
    if is_chat := chat_template and chat.has_template(subject):
        settings |= chat_settings(own)
        notes.append(f"run.py puts each text in the chat template. To turn that off, set {chat.TURN_OFF}.")
    template = ChatTemplate(settings["chat_template"], settings["special_tokens"]) if is_chat else None
    limit = min(token_limit(subject, max_length, 0), longest or UNLIMITED)
    if is_limited := limit < UNLIMITED // 2:
        tokenizer.enable_truncation(limit, direction="left" if is_chat else own.truncation_side)

    probes: list[Any] = [*_PROBES, " ".join(["soup", "and", "bread"] * (min(limit, _MOST_WORDS) // 3 + 2))]
    probes += [(probes[0], probes[1]), (probes[0], probes[-1])] if subject.task.takes == "pairs" else []
    probes += [" ".join(own.all_special_tokens[:3])] if own.split_special_tokens and own.all_special_tokens else []
    batches = prepare(subject, probes, 1, limit if is_limited else None, chat_template=is_chat).batches
    for probe, batch in zip(probes, batches, strict=True):
        first, second = (probe, None) if isinstance(probe, str) else probe
        text = template.prompt(first) if template else settings["prefix"] + first
        found = tokenizer.encode(text, second, add_special_tokens=not is_chat)
        ours = {"input_ids": found.ids, "token_type_ids": found.type_ids}
        if any(ours[name] != batch[name][0].tolist() for name in ours.keys() & batch.keys()):
            raise Unsupported(
                f"{type(own).__name__} does more than its tokenizer.json, and gives other tokens for {probe!r:.60}. "
                + ADVICE
            )

    pairs = "json" if subject.task.pools else "never"
    if subject.task.takes == "pairs" or subject.sentences.kind == CROSS_ENCODER:
        is_reranker = subject.sentences.kind == CROSS_ENCODER and config.num_labels == 1
        pairs = "often" if subject.task.pools and not is_reranker else "always"
    pad_ids = getattr(config, "pad_token_id", None), own.pad_token_id, 0
    pad_id = next(number for number in pad_ids if isinstance(number, int) and number >= 0)
    token_types = "token_type_ids" in batches[0] and not subject.task.generates
    return tokenizer, settings | {"pairs": pairs, "pad_id": pad_id, "token_types": token_types}, notes


def chat_settings(tokenizer: Any) -> dict[str, Any]:
    """With them, the runtime has given the tokens of `apply_chat_template` on several conversations."""
    source, special_tokens = tokenizer.get_chat_template(), dict(tokenizer.special_tokens_map)
    plain, advice = plain_tokenizer(tokenizer), f"Set {chat.TURN_OFF}, and give whole prompts."
    try:
        template = ChatTemplate(source, special_tokens)
    except Exception as error:  # a template may fail to compile in any way
        raise Unsupported(f"The chat template does not compile without transformers ({error}). {advice}") from error
    with_special_token = [{"role": "user", "content": f"a{tokenizer.eos_token}"}]
    for messages in (_TURNS[:1], _TURNS[:2], _TURNS, [_SYSTEM, *_TURNS], with_special_token):
        continues = messages[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not continues, "continue_final_message": continues, "return_dict": False}
        try:
            theirs = tokenizer.apply_chat_template(messages, **options)
        except Exception:  # as a template does that takes no system message
            theirs = None
        try:
            ours = plain.encode(template.prompt(messages), add_special_tokens=False).ids
        except BadArgument:
            ours = None
        if ours != theirs:
            raise Unsupported(f"Without transformers, the chat template gives other tokens for {messages}. {advice}")
    return {"chat_template": source, "special_tokens": special_tokens, "add_special_tokens": False}

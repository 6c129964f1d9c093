"""What each term on screen means. The panel and the saved page show it in place, and docs/glossary.md lists it."""

import re
from typing import NamedTuple

from markupsafe import Markup


class Term(NamedTuple):
    name: str
    meaning: str
    pattern: str = ""  # where it is more than the name and its plural


TERMS = (
    Term("95% interval", "The range that holds the true value 19 times in 20. If a speed-up's includes 1×, the gain may be noise."),
    Term("accuracy", "The share of inputs whose answer is the label that you gave."),
    Term("agreement", "How alike a variant's answers are to the original's. Both may be wrong, so it is not accuracy."),
    Term("at worst", "The bad end of a loss's 95% interval. Few inputs can miss a rare change, so it is at least 3% on 100 inputs, and 0.3% on 1,000."),
    Term("batch", "Several inputs that the model takes in one call.", "batch(?:es)?"),
    Term("beam", "One of the texts that a search keeps while it writes. More beams find likelier texts, and take longer."),
    Term("BetterTransformer", "An optimization that runs each layer as PyTorch's single, fused operator."),
    Term("bf16", "bfloat16, a floating-point format of two bytes. It is less exact than float32, and faster on CPUs that have it.", "bf16|bfloat16"),
    Term("budget", "The time that you can accept for an answer. It is met if 95 of 100 calls finish within it."),
    Term("calibration", "A run on sample inputs that finds how to round a model to int8 with the least error."),
    Term("capacity", "The most requests a second that a folder answers within a budget, counting their wait in the queue."),
    Term("chrF", "How many short runs of characters two texts share. 100% means the same text."),
    Term("close", "The answers are not exactly the original's, but the difference is rounding, or is within the quality limit.", "≈ close"),
    Term("conversion", "Making a variant from the original. Its time is spent once, before the first call."),
    Term("cosine", "How nearly two embeddings point the same way. 1, or 100%, means the same direction."),
    Term("embedding", "A list of numbers that stands for an input, so that similar inputs get similar numbers."),
    Term("F1", "One score for both finding the right items and finding no wrong ones. 100% is perfect."),
    Term("fell back", "The variant could not take some inputs, so the original's own code ran on them."),
    Term("folder", "What a save writes: the model and a run.py that answers raw inputs, ready to deploy.", "(?<=as a )folder|folder(?= to ship)|^Folder$"),
    Term("fused", "Several steps are done as one, which saves passing their results through memory."),
    Term("int8", "Weights rounded to one byte each. That makes a model smaller and faster, and its answers slightly different."),
    Term("jagged", "An optimization that lays inputs of different lengths end to end, so that no work is spent on padding."),
    Term("kernel", "A small compiled routine for one operation, such as a softmax. It is not the notebook's kernel."),
    Term("label", "The right answer for an input, which you give in a column of your table.", "(?<=your )labels|(?<=give )labels|(?<=takes )labels"),
    Term("latency", "The time from giving the model one input or batch until it answers."),
    Term("length penalty", "A higher one makes beam search prefer longer texts."),
    Term("lossless", "A lossless variant computes what the original does. Only the order of its sums differs."),
    Term("lossy", "A lossy variant gives up precision on purpose, as int8 does. So it is judged by its quality, against the quality limit."),
    Term("match", "The answers are the original's, to within the last digits that rounding moves.", "✓ match"),
    Term("matmul", "A matrix multiplication, which is most of a transformer's work."),
    Term("median", "The middle one of the measured times. A few slow ones do not move it."),
    Term("mismatch", "The answers differ from the original's by more than is allowed. Do not ship it.", "✕ mismatch"),
    Term("nDCG", "How near the top a search puts the right results. 100% is the best order."),
    Term("nearest neighbours", "The other inputs whose embeddings are most like an input's, as a search would find them. The top-10 overlap is how many of the nearest ten stay the same.", r"nearest neighbours|top-\d+ overlap"),
    Term("noisy", "The times varied much, or other programs used the machine during the run.", "noisy|within the noise"),
    Term("ONNX", "A file format for models. ONNX Runtime runs such a file from many languages, with no PyTorch."),
    Term("original", "Your model as transformers runs it, with nothing changed. In code, its key is \"baseline\"."),
    Term("p95", "The time within which 95 of 100 calls finish, so it shows the slow ones that an average hides."),
    Term("padding", "The filler that makes a batch's shorter inputs as long as its longest. The original computes on it all the same."),
    Term("pair", "Two texts that a model reads together, such as a question and a passage.", "(?<=takes )pairs"),
    Term("point", "One batch size, length and share of padding in a sweep.", r"(?<=\d )points?"),
    Term("precision", "The number format that the model computes in. float32 is the most exact, and float16 is usual on a GPU."),
    Term("quality limit", "The most that a lossy variant may lose. A limit of 2% lets a score of 90% fall to 88%. In code, that is max_drop=0.02."),
    Term("raw input", "A text, image or recording as you have it, before it is turned into numbers."),
    Term("relative error", "How far an output is from the original's, as a share of its size. 1e-06 is a millionth."),
    Term("repetition penalty", "Above 1, it makes a model less likely to repeat a token."),
    Term("round", "One timing of every variant, in a shuffled order. Many rounds even out a machine's ups and downs."),
    Term("SDPA", "PyTorch's fused attention, which transformers uses by default."),
    Term("speed-up", "The original's time divided by the variant's. 2× means half the time."),
    Term("sweep", "A run that measures many batch sizes, lengths and shares of padding, to show where each variant wins."),
    Term("thread", "A line of work that one core runs. A model's threads wait for each other, so one busy core slows them all."),
    Term("throughput", "How many inputs a model answers in a second, when many are waiting."),
    Term("token", "A word or a piece of one, which is the unit that a model reads and writes."),
    Term("tolerance", "The largest relative error that still counts as rounding."),
    Term("variant", "An optimized version of the original. A name such as jagged:int8 gives the optimization, and then the precision."),
    Term("word error rate", "The share of words that are wrong, missing or added. Lower is better."),
)  # fmt: skip
MEANINGS = {term.name.lower(): term.meaning for term in TERMS}
_ANY = "|".join(f"({term.pattern or re.escape(term.name) + 's?'})" for term in TERMS)
_FOUND = re.compile(rf"(?<![\w./-])(?:{_ANY})(?![\w/-])", re.IGNORECASE)
# results.css shows `data-meaning`. Where JupyterLab strips the style, from an untrusted notebook, the title still shows.
_MARKED = Markup('<span class="wb-term" tabindex="0" data-meaning="{0}"><abbr title="{0}">{1}</abbr></span>')


def explained(text: str, seen: set[str] | None = None) -> Markup:
    """The text as HTML, in which each term's first use shows its meaning on hover or focus. It adds those to `seen`."""
    html, start, seen = Markup(), 0, set() if seen is None else seen
    for found in _FOUND.finditer(text):
        if (term := TERMS[(found.lastindex or 1) - 1]).name not in seen:
            seen.add(term.name)
            html += text[start : found.start()] + _MARKED.format(term.meaning, found[0])
            start = found.end()
    return html + text[start:]

"""A variant's quality in words. Without labels it is agreement with the original, which must never read as accuracy."""

import re

from workbench.records import Quality
from workbench.units import capital, limit_text, percent

NOT_ACCURACY = "The original may itself be wrong. To learn how often either is right, give labels."
_AGREEMENTS = {
    "same (?:label|answer)": "It gives the original's answer for {value} of {count}",
    "same top token": "On {count}, it picks the original's next token {value} of the time",
    "word error rate": "Its text differs from the original's in {value} of {count}",
    r"top-(\d+) overlap": "On {count}, it finds {value} of the {0} nearest neighbours that the original finds",
}


def measured(quality: Quality) -> str:
    """A sentence with the figure, what it was held against, and how many inputs it rests on."""
    metric, value, own = quality.metric, percent(quality.value), percent(quality.baseline)
    singular = re.sub(r"s\b", "", quality.unit.replace("queries", "query"), count=1)
    count = f"{quality.count:,} {singular if quality.count == 1 else quality.unit}"
    if quality.labelled:
        whose = f" for {count}" * bool(quality.count)
        return f"On your labels{whose}, its {metric} is {value}, and the original's is {own}."
    if not is_perfect(quality):  # in half precision, both are held against float32
        return f"On {count}, its agreement with float32 by {metric} is {value}, and the original's is {own}."
    for pattern, sentence in _AGREEMENTS.items():
        if found := re.fullmatch(pattern, metric):
            return sentence.format(*found.groups(), value=value, count=count) + "."
    return f"On {count}, its agreement with the original by {metric} is {value}."


def is_perfect(quality: Quality) -> bool:
    """Whether the original has the best value that there is, as it has against itself."""
    return abs(quality.baseline - (not quality.lower_is_better)) < 5e-6


def change(drop: float) -> str:
    return "no loss" if abs(drop) < 5e-6 else f"a {'gain' if drop < 0 else 'loss'} of {percent(abs(drop))}"


def _outlook(quality: Quality) -> str:
    """A sentence with the end of the loss's 95% interval that lies towards the limit."""
    if quality.count < 2:  # one input has no spread to tell it from
        return ""
    if quality.is_within:
        return f"On more such inputs, expect at worst {change(quality.at_worst)}."
    return f"On more such inputs, expect at best {change(quality.interval[0])}."


def doubt(quality: Quality) -> str:
    """A sentence, if it is not sure which side of the limit the loss is on."""
    if quality.needed is None:
        return ""
    if quality.needed <= quality.count:
        return "That is too near the limit to be sure, and more inputs would not tell."
    had = f"this run had {quality.count:,}, and about {quality.needed:,} would do"
    return f"There are too few {quality.unit} to be sure: {had}."


def judged(quality: Quality) -> str:
    """The figure, how it stands to the limit, and any doubt of that."""
    side = "within" if quality.is_within else "over"
    limit = f", which is {side} the quality limit of {limit_text(quality.max_drop)}" * (quality.max_drop is not None)
    said = measured(quality), f"That is {change(quality.drop)}{limit}.", _outlook(quality), doubt(quality)
    return " ".join(filter(None, said))


def heading(quality: Quality) -> tuple[str, str]:
    """For a column or an axis: a title, and its small print."""
    if quality.labelled:
        return capital(quality.metric), "on your labels"
    against = "the original" if is_perfect(quality) else "float32"
    if quality.lower_is_better:
        return "Words that differ", f"from {against}"
    return "Agreement", f"with {against}{by_metric(quality)}"


def by_metric(quality: Quality) -> str:
    """It is left unsaid where that is simply having the same answer, as "label" would suggest a right one."""
    return "" if quality.metric in ("same label", "same answer") else f", by {quality.metric}"

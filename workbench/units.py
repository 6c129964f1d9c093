"""Sizes, times, rates and lists as people read them."""

from collections.abc import Sequence
from decimal import Decimal


def size_text(size: int) -> str:
    if size >= 999.5e6:
        return f"{size / 1e9:.2f} GB"
    return f"{size / 1e6:.{int(size < 9.95e6)}f} MB" if size >= 999.5e3 else f"{size / 1e3:.0f} kB"


def duration(ms: float | None) -> str:
    if ms is None:
        return ""
    if 0 < ms < 0.09995:
        return f"{number(ms * 1e3)} µs"
    return f"{ms / 1e3:,.2f} s" if ms >= 999.5 else f"{number(ms)} ms"


def bandwidth_text(gigabytes_per_s: float) -> str:
    return f"{number(gigabytes_per_s)} GB/s" if gigabytes_per_s >= 0.9995 else f"{number(gigabytes_per_s * 1e3)} MB/s"


def number(value: float) -> str:
    """To three digits, or whole if it has more, and never an exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{Decimal(f'{value:.3g}'):f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def clock(seconds: float) -> str:
    """A place in a recording, such as 1:05."""
    return f"{int(seconds // 60)}:{int(seconds % 60):02}"


def percent(share: float) -> str:
    """With more digits where one would round it to nothing or to all."""
    return f"{share:.{3 if 5e-6 < min(abs(share), abs(1 - share)) < 0.001 else 1}%}"


def limit_text(max_drop: float | None) -> str:
    return f"{100 * (max_drop or 0):g}%"


def listed(words: Sequence[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def capital(text: str) -> str:
    """Names such as chrF and nDCG keep their case."""
    return text[0].upper() + text[1:] if text.split()[0].islower() else text

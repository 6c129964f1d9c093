"""Sizes, times and rates as people read them."""


def size_text(size: int) -> str:
    if size >= 999.5e6:
        return f"{size / 1e9:.2f} GB"
    return f"{size / 1e6:.{int(size < 9.95e6)}f} MB" if size >= 999.5e3 else f"{size / 1e3:.0f} kB"


def duration(ms: float | None) -> str:
    if ms is None:
        return ""
    return f"{ms / 1e3:.2f} s" if ms >= 999.5 else f"{ms:.3g} ms"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"

"""Whether our CPU kernels run on this machine, and in which precisions they pay."""

from workbench.runtime.kernels import host as _host
from workbench.runtime.kernels.target import Target


def host() -> Target | None:
    """None where they do not run."""
    return _host.host()


def unsupported_reason(precision: str) -> str | None:
    """Why this machine cannot gain from the kernels of a precision, if it cannot."""
    if not (target := host()):
        return _host.missing()
    if precision == "bf16" and not target.is_native("bf16"):
        return f"this CPU has {target} and no bfloat16 instructions, so they would be slower than float32"
    return None

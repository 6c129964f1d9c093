"""What a comparison found about a budget for the p95, in words."""

from workbench.records import Budget, Comparison, Result
from workbench.report.phrases import called, clause
from workbench.stats import FEWEST_TO_MEET
from workbench.units import duration, number


def choice(report: Comparison) -> Result:
    """What a reader of this report would deploy."""
    return report.winner or report.results[0]


def missed(report: Comparison) -> Budget | None:
    """The figures of that choice, if it misses the budget."""
    budget = choice(report).timing.budget
    return budget if budget and budget.answer == "misses" else None


def is_unsure(report: Comparison) -> bool:
    budget = choice(report).timing.budget
    return bool(budget and budget.answer == "too few samples")


def miss(report: Comparison, budget: Budget) -> str:
    """What follows the choice's name."""
    over = (budget.p95_ms or 0) / (report.budget_ms or 1)
    by = (
        f": it takes {number(round(over, over < 10))}× as long" if over >= 2 else f" by {over - 1:.0%}" * (over >= 1.01)
    )
    return f"misses the budget of {report.budget_ms:g} ms{by}"


def findings(report: Comparison) -> list[str]:
    """One sentence on the choice, and one on the others."""
    chosen = choice(report)
    if not ((budget := chosen.timing.budget) and budget.p95_ms):
        return []
    if budget.answer == "too few samples":
        why = (
            f"showing that it is met takes {FEWEST_TO_MEET}"
            if budget.samples < FEWEST_TO_MEET
            else "the p95 is close to it"
        )
        answer = (
            f"was timed on too few batches to judge the budget of {report.budget_ms:g} ms: {budget.samples}, and {why}"
        )
    else:
        answer = miss(report, budget) if budget.answer == "misses" else f"meets the budget of {report.budget_ms:g} ms"
    said = f"{called(chosen)} {answer}. Its p95 is {duration(budget.p95_ms)}, for one batch at a time from raw inputs."

    def answered(answer: str) -> list[Result]:
        others = (result for result in report if result.kept_parity and result is not chosen)
        return [result for result in others if result.timing.budget and result.timing.budget.answer == answer]

    clauses = clause(answered("meets"), "meets", "meet", "it" + " too" * (budget.answer == "meets"))
    clauses += clause(answered("misses"), "misses", "miss", "it" + " too" * (budget.answer == "misses"))
    clauses += clause(answered("too few samples"), "has", "have", "too few batches to tell")
    return [f"{said} Of the others, {'; '.join(clauses)}" if clauses else said]

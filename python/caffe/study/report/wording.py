"""The findings, in plain sentences."""

from collections.abc import Callable

from caffe.study.report.anova import ALPHA, Model, Term
from caffe.study.report.tukey import Comparison

Format = Callable[[float], str]


def p_value(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}" if p < 0.1 else f"p = {p:.2f}"


def listed(words: list[str] | Term) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"


def main_effect(model: Model, comparison: Comparison, value: Format) -> str:
    (name,), groups, p = comparison.term, comparison.groups, model.p(comparison.term)
    if p >= ALPHA:
        return f"On average, {name} makes no significant difference ({p_value(p)})."
    best, worst = groups.iloc[0], groups.iloc[-1]
    return (
        f"{name} matters ({p_value(p)}): from {value(worst['mean'])} with {worst['name']} "
        f"to {value(best['mean'])} with {best['name']}."
    )


def interactions(model: Model) -> str:
    kept = [
        f"{listed(term)} ({p_value(model.p(term))})"
        for term in model.highest_terms()
        if len(term) > 1
    ]
    if not kept:
        return "No interaction is significant."
    return f"Some factors interact, so an average can mislead: {'; '.join(kept)}."


def best_group(comparison: Comparison, value: Format) -> str:
    others, mean = len(comparison.like_best), comparison.groups["mean"].iloc[0]
    rest = (
        f"{others} of the other {len(comparison.groups) - 1} cannot be told from it"
        if others
        else "All others are significantly worse"
    )
    return f"The {comparison.goal} combination is {comparison.best}, at {value(mean)}. {rest}."


def against_baseline(comparison: Comparison, baselines: list[str], value: Format) -> str:
    means = comparison.groups.set_index("name")["mean"]
    ours, theirs = (
        next(str(n) for n in means.index if (n in baselines) == flag) for flag in (False, True)
    )
    difference, p = comparison.difference(ours, theirs)
    verdict = "cannot be told from" if p >= ALPHA else "is above" if difference > 0 else "is below"
    return (
        f"The {comparison.goal} combination {verdict} the best baseline, {theirs}, "
        f"at {value(means[theirs])} ({p_value(p)})."
    )


def assumptions(checks: dict[str, float | None]) -> list[str]:
    subjects = {
        "normality": "The residuals are not normal",
        "equal_variance": "The cells' variances differ",
    }
    failed = [
        f"{subjects[name]} ({p_value(p)})."
        for name, p in checks.items()
        if p is not None and p < ALPHA
    ]
    return [" ".join([*failed, "Treat p-values near 0.05 with caution."])] if failed else []

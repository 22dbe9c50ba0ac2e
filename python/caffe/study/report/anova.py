"""The n-way analysis of variance, with Type II sums of squares."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.formula.api import ols
from statsmodels.stats.anova import anova_lm

ALPHA = 0.05

Term = tuple[str, ...]


@dataclass
class Model:
    terms: list[Term]
    table: pd.DataFrame  # term, df, sum_sq, F, p and partial_eta_sq; the last row is the residual
    residuals: Any
    fitted: Any

    def p(self, term: Term) -> float:
        return float(self.table["p"].iloc[self.terms.index(term)])

    def highest_terms(self) -> list[Term]:
        """Those that no other term contains."""
        return [t for t in self.terms if not any(set(t) < set(other) for other in self.terms)]


@dataclass
class Anova:
    full: Model | None
    reduced: Model | None
    notes: list[str]


def _regression(runs: pd.DataFrame, response: str, terms: list[Term]) -> Any:
    # The users' names stay out of the formula, which statsmodels evaluates as code.
    codes = {name: f"f{i}" for i, name in enumerate(dict.fromkeys(itertools.chain(*terms)))}
    data = pd.DataFrame(
        {code: runs[name].astype("category").cat.codes for name, code in codes.items()}
    )
    formula = " + ".join(":".join(f"C({codes[name]}, Sum)" for name in term) for term in terms)
    return ols(f"y ~ {formula}", data.assign(y=runs[response]))


def fit(runs: pd.DataFrame, response: str, terms: list[Term]) -> Model:
    """`terms` must be in order of size."""
    result = _regression(runs, response, terms).fit()
    table = anova_lm(result, typ=2).reset_index(drop=True).rename(columns={"PR(>F)": "p"})
    table["term"] = [*(":".join(term) for term in terms), "Residual"]
    table["df"] = table["df"].astype(int)
    table["partial_eta_sq"] = (table["sum_sq"] / (table["sum_sq"] + result.ssr)).iloc[:-1]
    columns = ["term", "df", "sum_sq", "F", "p", "partial_eta_sq"]
    return Model(terms, table[columns], result.resid.to_numpy(), result.fittedvalues.to_numpy())


def _estimable_terms(
    runs: pd.DataFrame, response: str, factors: list[str], notes: list[str]
) -> list[Term]:
    every = [
        t for size in range(1, len(factors) + 1) for t in itertools.combinations(factors, size)
    ]
    levels = {name: runs[name].nunique() for name in factors}
    counts = runs.groupby(factors, observed=False).size()
    terms = every
    if (counts == 0).any():
        example = ", ".join(np.atleast_1d(counts.index[counts == 0][0]))
        terms = []
        for term in every:
            if len(term) == 1 or all(
                part in terms for part in itertools.combinations(term, len(term) - 1)
            ):
                matrix = _regression(runs, response, [*terms, term]).exog
                if np.linalg.matrix_rank(matrix) == matrix.shape[1]:
                    terms.append(term)
        notes.append(
            f"{(counts == 0).sum()} of the {len(counts)} cells have no runs, such as ({example}). "
            "These terms cannot be estimated and are left out: "
            f"{', '.join(':'.join(t) for t in every if t not in terms)}."
        )
    elif counts.nunique() > 1:
        notes.append(
            f"The cells have {counts.min()} to {counts.max()} runs. Type II sums of squares "
            "allow for that, but the pooled means in Tukey's tests lean towards the fuller cells."
        )
    if terms and 1 + sum(math.prod(levels[name] - 1 for name in term) for term in terms) >= len(
        runs
    ):
        notes.append(
            f"With one run in each cell there is no direct measure of error, so "
            f"{':'.join(terms[-1])} stands in for it. Add replicates to test that term."
        )
        terms = terms[:-1]
    return terms


def reduce(runs: pd.DataFrame, response: str, model: Model) -> Model:
    """Drop interactions that are not significant, largest first, unless a kept one contains it."""
    for size in range(len(model.terms[-1]), 1, -1):
        dropped = [t for t in model.highest_terms() if len(t) == size and model.p(t) >= ALPHA]
        if dropped:
            model = fit(runs, response, [term for term in model.terms if term not in dropped])
    return model


def analyse(runs: pd.DataFrame, response: str, factors: list[str]) -> Anova:
    varying = [name for name in factors if runs[name].nunique() > 1]
    notes = [
        f"{name} has only one level, so it is left out." for name in factors if name not in varying
    ]
    terms = _estimable_terms(runs, response, varying, notes) if varying else []
    if not terms:
        return Anova(None, None, [*notes, "There are too few runs to test anything."])
    if _regression(runs, response, terms).fit().ssr <= 1e-24 * (runs[response] ** 2).sum():
        return Anova(
            None,
            None,
            [
                *notes,
                f"{response} does not vary within cells, so there is no error to test against.",
            ],
        )
    full = fit(runs, response, terms)
    return Anova(full, reduce(runs, response, full), notes)


def check_assumptions(
    runs: pd.DataFrame, response: str, factors: list[str], model: Model
) -> dict[str, float | None]:
    """The p-values of the Shapiro-Wilk and Levene tests, or None where there are too few runs."""
    cells = [
        cell.to_numpy()
        for _, cell in runs.groupby(factors, observed=True)[response]
        if len(cell) > 2
    ]
    spreads = [np.ptp(abs(cell - np.median(cell))) for cell in cells]
    return {
        "normality": float(stats.shapiro(model.residuals[:5000]).pvalue) if len(runs) > 2 else None,
        "equal_variance": float(stats.levene(*cells).pvalue)
        if len(cells) > 1 and any(spreads)
        else None,
    }

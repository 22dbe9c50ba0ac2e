"""Sets a preset's results beside those of Altamirano and Gershenson (arXiv 2409.00140).

paper-results.csv holds the figures of their Tables 2 and 4. Their degrees of freedom show that they
took size as the six weight counts, so their claims are checked that way.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pandas as pd

from caffe.study.report import anova, tukey
from caffe.study.report.anova import ALPHA
from caffe.study.report.results import Results
from caffe.study.report.wording import p_value

ACTIVATION, HEAD, INIT, WEIGHTS = "activation", "fully_connected", "initialisation", "weight count"
RESPONSE = "test_accuracy"

Verdict = tuple[bool, str]


@dataclass
class Claim:
    text: str
    reproduced: bool | None  # None if the runs cannot test it
    evidence: str


def published(preset: str) -> dict[tuple[object, ...], object]:
    """The paper's rows, by model and initialisation."""
    table = pd.read_csv(Path(__file__).with_name("paper-results.csv"))
    return {(row.model, row.init): row for row in table.itertuples() if row.dataset == preset}


class _UntestableError(Exception):
    pass


class Evidence:
    def __init__(self, results: Results) -> None:
        self.runs, self.baselines = results.runs.copy(), results.baselines
        labels = self.runs["weights"].map("{:,}".format) + " (" + self.runs["model"].str[7:] + ")"
        self.runs[WEIGHTS] = labels.astype("category")
        self.anova = anova.analyse(self.runs, RESPONSE, [ACTIVATION, INIT, WEIGHTS])
        self.compare = cache(lambda *term: tukey.compare(self.runs, RESPONSE, term))

    def _compared(self, *term: str) -> tukey.Comparison:
        return self._testable(self.compare(*term))

    @staticmethod
    def _testable(comparison: tukey.Comparison | None) -> tukey.Comparison:
        if comparison is None:
            raise _UntestableError
        return comparison

    def interacts(self, expected: bool, *term: str) -> Verdict:
        if self.anova.full is None or term not in self.anova.full.terms:
            raise _UntestableError
        p = self.anova.full.p(term)
        return (p < ALPHA) == expected, p_value(p)

    def beats(self, factor: str, winners: list[str], losers: list[str]) -> Verdict:
        found = {(a, b): self._compared(factor).difference(a, b) for a in winners for b in losers}
        (a, b), (difference, p) = min(found.items(), key=lambda item: item[1][0])
        holds = all(difference > 0 and p < ALPHA for difference, p in found.values())
        return holds, f"{a} less {b}: {100 * difference:+.2f} points, {p_value(p)}"

    def _alike(self, comparison: tukey.Comparison) -> Verdict:
        differing = int(comparison.pairs["significant"].sum())
        return not differing, f"{differing} of {len(comparison.pairs)} pairs differ"

    def no_difference(self, factor: str) -> Verdict:
        return self._alike(self._compared(factor))

    def largest_are_alike(self) -> Verdict:
        largest = self.runs[self.runs["size"] == "1"]
        return self._alike(self._testable(tukey.compare(largest, RESPONSE, (INIT, HEAD))))

    def sized(self, *sizes: str) -> list[str]:
        return list(self.runs[WEIGHTS][self.runs["size"].isin(sizes)].unique())

    def among_best(self, term: tuple[str, ...], *parts: str) -> Verdict:
        """Whether a group whose name has all the parts cannot be told from the best."""
        comparison = self._compared(*term)
        top = [
            name
            for name in (comparison.best, *comparison.like_best)
            if all(p in name for p in parts)
        ]
        return bool(top), f"the best group is {comparison.best}" + (
            f"; {top[0]} is as good" if top and top[0] != comparison.best else ""
        )

    def match_the_baseline(self) -> Verdict:
        best = self.runs.groupby(["model", INIT], observed=True)[RESPONSE].mean().nlargest(5).index
        chosen = self.runs[pd.MultiIndex.from_frame(self.runs[["model", INIT]]).isin(best)]
        runs = pd.concat([chosen, self.baselines]).astype({INIT: str})
        comparison = self._testable(tukey.compare(runs, RESPONSE, ("model", INIT)))
        names = list(comparison.groups["name"])
        ours, real = (
            next(n for n in names if n.startswith("CONV") == flag) for flag in (False, True)
        )
        difference, p = comparison.difference(ours, real)
        return (
            p >= ALPHA or difference > 0,
            f"{ours} less {real}: {100 * difference:+.2f} points, {p_value(p)}",
        )

    def peak_sooner(self, share: float) -> Verdict:
        cells = self.runs.groupby(["model", INIT], observed=True)["epoch"].mean()
        sooner = int((cells < self.baselines["epoch"].mean()).sum())
        return sooner > share * len(
            cells
        ), f"{sooner} of {len(cells)} cells peak before the baseline's mean epoch"


_Test = Callable[[Evidence], Verdict]
_SIMILAR = "The best quaternion models are at least as accurate as the real-valued one."
_CLAIMS: dict[str, dict[str, _Test]] = {
    "mnist": {
        "The four factors do not interact all together.": lambda e: e.interacts(
            False, ACTIVATION, INIT, WEIGHTS
        ),
        "Initialisation interacts with layer type and size.": lambda e: e.interacts(
            True, INIT, WEIGHTS
        ),
        "Activation interacts with layer type and size.": lambda e: e.interacts(
            True, ACTIVATION, WEIGHTS
        ),
        "SQReLU is slightly better than FQReLU.": lambda e: e.beats(
            ACTIVATION, ["SQReLU"], ["FQReLU"]
        ),
        "On their own, the initialisations do not differ.": lambda e: e.no_difference(INIT),
        "On their own, QIP and QFC do not differ.": lambda e: e.no_difference(HEAD),
        "The largest models beat the rest.": lambda e: e.beats(
            WEIGHTS, e.sized("1"), e.sized("1-2", "1-4")
        ),
        "In the largest models, initialisation and layer type do not matter.": (
            Evidence.largest_are_alike
        ),
        "Some models with a quarter of the weights match the best.": lambda e: e.among_best(
            (INIT, WEIGHTS), "-1-2)"
        ),
        _SIMILAR: Evidence.match_the_baseline,
        "Most quaternion models peak in fewer epochs than the real-valued one.": lambda e: (
            e.peak_sooner(0.5)
        ),
    },
    "cifar10": {
        "The four factors interact all together.": lambda e: e.interacts(
            True, ACTIVATION, INIT, WEIGHTS
        ),
        "FQReLU is better than SQReLU.": lambda e: e.beats(ACTIVATION, ["FQReLU"], ["SQReLU"]),
        "QIP is better than QFC.": lambda e: e.beats(HEAD, ["QIP"], ["QFC"]),
        "Quaternion initialisations beat channel-wise ones.": lambda e: e.beats(
            INIT, ["QXavier", "QHe"], ["Xavier", "He"]
        ),
        "FQReLU-QIP-1 with QHe is among the best.": lambda e: e.among_best(
            (ACTIVATION, INIT, WEIGHTS), "FQReLU, QHe", "(QIP-1)"
        ),
        "QIP models with a quarter of the weights match the best.": lambda e: e.among_best(
            (WEIGHTS,), "(QIP-1-2)"
        ),
        _SIMILAR: Evidence.match_the_baseline,
        "Some quaternion models peak in fewer epochs than the real-valued one.": lambda e: (
            e.peak_sooner(0)
        ),
    },
}


def check_claims(preset: str, evidence: Evidence, is_complete: bool) -> list[Claim]:
    claims = []
    for text, test in _CLAIMS[preset].items():
        try:
            if not is_complete:
                raise _UntestableError
            claims.append(Claim(text, *test(evidence)))
        except _UntestableError:
            claims.append(Claim(text, None, "there are too few runs"))
    return claims

"""The statistics, and reports on CSV files."""

import csv
import itertools
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import caffe
from caffe.study import write_report
from caffe.study.report import anova, tukey
from caffe.study.report.results import read_results

# The battery lives of Montgomery's Design and Analysis of Experiments, by material and temperature.
LIVES = [
    [[130, 155, 74, 180], [34, 40, 80, 75], [20, 70, 82, 58]],
    [[150, 188, 159, 126], [136, 122, 106, 115], [25, 70, 58, 45]],
    [[138, 110, 168, 160], [174, 120, 150, 139], [96, 104, 82, 60]],
]
FACTORS = ["material", "heat"]


def batteries(materials=("one", "two", "three")):
    rows = [
        (material, heat, life / 10)
        for material, cells in zip(materials, LIVES, strict=True)
        for heat, lives in zip(("cold", "mild", "hot"), cells, strict=True)
        for life in lives
    ]
    return pd.DataFrame(rows, columns=[*FACTORS, "life"])


def report(table):
    table.to_csv("runs.csv", index=False)
    page = write_report("runs.csv", "out", "life", FACTORS).read_text()
    page = re.sub(r'src="[^"]*"', "", page)
    assert not re.search(r"\bnan\b", page + Path("out/anova.csv").read_text(), re.IGNORECASE)
    return page


def test_the_published_example():
    assert "heat matters (p &lt; 0.001)" in report(batteries())
    table = pd.read_csv("out/anova.csv")
    assert list(table["term"]) == ["material", "heat", "material:heat", "Residual"]
    assert list(table["df"]) == [2, 2, 4, 27]
    assert list((table["sum_sq"] * 100).round(2)) == [10683.72, 39118.72, 9613.78, 18230.75]
    assert list(table["F"][:3].round(2)) == [7.91, 28.97, 3.56]
    assert list(table["p"][[0, 2]].round(4)) == [0.002, 0.0186]


def test_unbalanced_sums_of_squares_compare_nested_models():
    runs = batteries().drop(index=[0, 1, 9, 14, 30])

    def residual(*terms):
        columns = [pd.get_dummies(runs[term].sum(axis=1)) for term in terms]
        x = np.hstack(columns).astype(float)
        return ((runs["life"] - x @ np.linalg.lstsq(x, runs["life"], 1e-10)[0]) ** 2).sum()

    a, b = ["material"], ["heat"]
    both, full = residual(a, b), residual(a + b)
    expected = [residual(b) - both, residual(a) - both, both - full, full]
    np.testing.assert_allclose(anova.analyse(runs, "life", FACTORS).full.table["sum_sq"], expected)


def simulated(rng):
    runs = pd.DataFrame(itertools.product("xy", "pqr", "uv", range(5)), columns=[*"abc", "n"])
    return runs.assign(y=rng.normal(size=len(runs)))


def test_planted_effects_are_found_and_keep_their_parts(rng):
    runs = simulated(rng)
    runs["y"] += 2 * (runs["c"] == "u") + 2 * ((runs["a"] == "x") == (runs["b"] == "p"))
    reduced = anova.analyse(runs, "y", list("abc")).reduced
    assert reduced.terms == [("a",), ("b",), ("c",), ("a", "b")]
    assert max(reduced.p(("c",)), reduced.p(("a", "b"))) < 0.001


def test_false_positives_are_near_five_percent(rng):
    terms = anova.analyse(simulated(rng), "y", list("abc")).full.terms
    p = np.array([anova.fit(simulated(rng), "y", terms).table["p"][:-1] for _ in range(150)])
    assert 0.03 < (p < 0.05).mean() < 0.07  # three standard errors of 1,050 tests


@pytest.mark.parametrize("term", [("b",), ("a", "b", "c")])
def test_tukey_matches_scipy(rng, term):
    runs = simulated(rng).drop(index=[0, 1, 22])
    runs["y"] += 1.5 * (runs["b"] == "p")
    groups = {", ".join(key): cell["y"] for key, cell in runs.groupby(list(term))}
    expected, names = stats.tukey_hsd(*groups.values()), list(groups)
    interval = expected.confidence_interval()
    for pair in tukey.compare(runs, "y", term).pairs.itertuples():
        index = names.index(pair.group1), names.index(pair.group2)
        assert pair.p == pytest.approx(expected.pvalue[index], rel=2e-3, abs=1e-9)
        assert (pair.lower, pair.upper) == pytest.approx(
            (interval.low[index], interval.high[index])
        )
        assert pair.significant == (expected.pvalue[index] < 0.05)


@pytest.mark.parametrize(
    ("rows", "explanation"),
    [
        (slice(4, None), "1 of the 9 cells have no runs, such as (one, cold)"),
        (slice(None, None, 4), "With one run in each cell"),
        (slice(1), "too few runs"),
    ],
)
def test_thin_data_is_explained(rows, explanation):
    assert explanation in report(batteries()[rows])


def test_a_constant_response_is_explained():
    assert "does not vary" in report(batteries().assign(life=1))


def test_level_names_stay_text():
    page = report(batteries(["1-2", "=x", "<b>$_$"]))
    assert "&lt;b&gt;$_$" in page
    assert "<b>$_$" not in page
    with Path("out/tukey.csv").open() as file:
        names = {cell for row in csv.reader(file) if row[0] == "material" for cell in row[1:3]}
    assert names == {"'1-2", "'=x", "<b>$_$"}


@pytest.mark.parametrize(
    "saved",
    [
        lambda t: t.to_csv(index=False, sep=";", decimal=","),
        lambda t: t.to_csv(index=False, sep="\t", lineterminator="\r"),
        lambda t: t.to_csv(index=False, decimal=","),
        lambda t: "\ufeffMy results,,\n,,\n" + t.to_csv(index=False, lineterminator="\r\n,,\r\n"),
        lambda t: t.rename(columns=str.upper).to_csv(index=False).replace("hot", " HOT ", 5),
        lambda t: t.to_csv(index=False).replace("one", "one.", 2).replace("two", "\uff54wo", 2),
        lambda t: t.assign(seed=t.index % 4).to_csv(index=False).replace("material", "model"),
    ],
)
def test_spreadsheets_give_the_same_table(saved):
    Path("saved.csv").write_bytes(saved(batteries()).encode())
    results = read_results(Path("saved.csv"), "life", [])
    found = anova.analyse(results.runs, results.response, results.factors).full.table
    np.testing.assert_allclose(
        found["F"], anova.analyse(batteries(), "life", FACTORS).full.table["F"]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,lives\nx,1\n", 'no column "life"'),
        ("a,life\nx,1\ny,oops\n", 'runs.csv:3: life is "oops"'),
        ("a,life\nx,1,5\n", "runs.csv:2 has more cells"),
        ("a;life\nx;1,500\ny;2,250\n", "decimals or thousands"),
        ("a,life\nx,1\n,2\n", "runs.csv:3: a is empty"),
        ("a,life\n", "must be rows"),
        ("a,life\n" + "".join(f"{i},1\n" for i in range(1001)), "limit of 1,000"),
    ],
    ids=range(7),
)
def test_bad_files_are_named(text, message):
    Path("runs.csv").write_text(text)
    with pytest.raises(caffe.Error, match=message):
        write_report("runs.csv", "out", "life", ["a"])

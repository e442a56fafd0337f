"""Every example and snippet runs, and the API page and the docstrings cover what is public."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import sklearn_blr
from sklearn_blr import (
    checking,
    effects,
    likelihoods,
    metrics,
    mixture,
    plots,
    posterior,
    predictive,
    priors,
    solvers,
    terms,
)

ROOT = Path(__file__).parents[1]
SNIPPETS = {
    page.name: blocks
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}
RESULTS = (mixture, posterior, predictive)  # Only the library constructs their classes.
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (sklearn_blr, likelihoods, metrics, plots, priors, solvers, terms, *RESULTS)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
ANSWERS = {"sklearn_blr.effects.Estimate": effects.Estimate}
ANSWERS["sklearn_blr.checking.Diagnosis"] = checking.Diagnosis
CONSTRUCTED = [
    name
    for name, value in PUBLIC.items()
    if inspect.isclass(value) and not name.startswith(tuple(m.__name__ for m in RESULTS))
]


@pytest.mark.parametrize("page", SNIPPETS)
def test_snippets_run(monkeypatch, tmp_path, capsys, page):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(SNIPPETS[page]), page, "exec"), {})
    assert not re.search(r"\bnan\b", capsys.readouterr().out)


def test_the_quickstart(capsys):
    result = runpy.run_path(str(ROOT / "examples" / "quickstart.py"))
    assert (result["search"].predict(result["X_test"]) == result["y_test"]).mean() > 0.9
    assert "size_large" in capsys.readouterr().out


def test_the_search_over_solvers(capsys):
    result = runpy.run_path(str(ROOT / "examples" / "search_solvers.py"))
    assert (result["search"].predict(result["X_test"]) == result["y_test"]).mean() > 0.9
    assert "NaN" not in capsys.readouterr().out


def test_the_fit_of_parquet_files(monkeypatch):
    monkeypatch.setattr("sys.argv", ["parquet.py", "--small"])
    result = runpy.run_path(str(ROOT / "examples" / "parquet.py"), run_name="__main__")
    assert result["errors"].max() < 4


def picture(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    result = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert (tmp_path / f"{name}.png").stat().st_size > 10_000
    return result


def test_the_picture_of_himmelblaus_minima(monkeypatch, tmp_path):
    assert len(picture("himmelblau", monkeypatch, tmp_path)["result"].xl) == 4


def test_the_picture_of_a_wall(monkeypatch, tmp_path):
    assert picture("wall", monkeypatch, tmp_path)["mean"] > 0.5


def test_the_picture_of_a_flat_minimum(monkeypatch, tmp_path):
    shares = picture("flat_minimum", monkeypatch, tmp_path)["flat_shares"]
    assert shares[0] < 0.5 < shares[-1]


def test_the_bandit(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", ["bandit.py", "--small"])
    regrets = picture("bandit", monkeypatch, tmp_path)["regrets"]
    assert regrets["Thompson, half_life=300"] < regrets["Thompson, no forgetting"]


def test_active_learning(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", ["active_learning.py", "--small"])
    losses = picture("active_learning", monkeypatch, tmp_path)["losses"]
    assert losses["mutual information"] < losses["random"]


def test_the_forecast_of_carbon_dioxide(monkeypatch, tmp_path):
    assert picture("carbon_dioxide", monkeypatch, tmp_path)["coverage"] > 0.7


def test_the_recessions(monkeypatch, tmp_path):
    years = set(picture("recessions", monkeypatch, tmp_path)["bad_years"])
    assert years >= {1974, 1982, 2008}
    assert not years & {1965, 1988, 1997}


def test_the_price_of_medical_costs(monkeypatch, tmp_path):
    result = picture("medical_costs", monkeypatch, tmp_path)
    assert abs(result["costs"] / result["prices"] - 1).max() < 0.2


def test_the_survival_curves(monkeypatch, tmp_path):
    assert max(picture("survival", monkeypatch, tmp_path)["gaps"]) < 0.07


def test_the_clusters_of_wines(monkeypatch, tmp_path):
    assert picture("wines", monkeypatch, tmp_path)["agreement"] > 0.8


def test_the_mixed_model_of_firms():
    result = runpy.run_path(str(ROOT / "examples" / "firms.py"))
    assert result["ranking"]["model"][0] == "a trend for each firm"
    assert 0 < result["low"] < result["high"] < 1


def test_the_additive_model_of_marriages(monkeypatch, tmp_path):
    assert picture("marriages", monkeypatch, tmp_path)["high"] < 0


def test_the_pictures_of_the_displays(monkeypatch, tmp_path):
    with pytest.warns(UserWarning, match="overdispersed.*'poisson'"):  # The example shows why.
        coverages = picture("plots", monkeypatch, tmp_path)["coverages"]
    errors = {name: abs(c.observed[0] - c.predicted[0]).max() for name, c in coverages.items()}
    assert errors["negative_binomial"] < 0.05 < errors["poisson"]
    assert (tmp_path / "band.png").stat().st_size > 10_000


def test_every_example_has_a_test():
    tests = Path(__file__).read_text(encoding="utf-8")
    names = [script.stem for script in ROOT.glob("examples/*.py")]
    assert [n for n in names if not re.search(rf'picture\("{n}"|/ "{n}\.py"', tests)] == []


def test_the_readme_links_to_every_page_and_to_nothing_missing():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    targets = {ROOT / target for target in re.findall(r"\]\(([\w./]+)[#)]", readme)}
    assert targets >= set(ROOT.glob("docs/*.md"))
    assert [target for target in targets if not target.exists()] == []


def test_the_api_page_has_exactly_the_public_names():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    listed = [
        f"{module}.{name}"
        for module, rows in re.findall(r"^\| In `([\w.]+)`.*\n((?:\|.*\n)+)", page, re.MULTILINE)
        for name in re.findall(r"^\| `(\w+)", rows, re.MULTILINE)
    ]
    assert sorted(listed) == sorted(PUBLIC | ANSWERS)


@pytest.mark.parametrize("name", CONSTRUCTED)
def test_a_docstring_lists_its_constructors_parameters(name):
    section = re.search(
        r"^Parameters\n-+\n(.*?)(\n\n|\Z)", inspect.getdoc(PUBLIC[name]), re.DOTALL | re.MULTILINE
    )
    entries = re.findall(r"^(\w[\w, ]*?)(?: :|$)", section[1] if section else "", re.MULTILINE)
    listed = [parameter for entry in entries for parameter in entry.split(", ")]
    assert sorted(listed) == sorted(inspect.signature(PUBLIC[name]).parameters)

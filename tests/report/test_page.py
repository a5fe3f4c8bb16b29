import copy
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import talweg
from talweg.analysis import direction_effects, eigenlines
from talweg.cli.app import app
from tests.report.browser import get_figure_texts, get_figure_titles, open_page
from tests.report.runs import (
    EXACT,
    create_decaying_loss,
    create_objective,
    create_run,
    train_and_log,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def test_the_command_writes_a_page_with_findings_first_that_fits_a_phone(tmp_path):
    run, out = train_and_log(tmp_path / "run"), tmp_path / "pages" / "run.html"
    result = CliRunner().invoke(app, ["report", str(run), "--out", str(out)])
    assert result.stdout == f"{out}\n"
    with open_page(out, width=360) as page:
        assert page.locator("h2").all_inner_texts() == ["Findings", "run"]
        assert "The loss went from" in page.inner_text("#findings")
        expected = {"Loss", "Sharpness against the threshold", "SANE", "Alignment", "Averaging"}
        assert expected | {"The spectrum over time", "Layers"} <= set(get_figure_titles(page))
        assert str(tmp_path) not in page.content()


def test_user_names_are_escaped(tmp_path):
    names = ["<img src=x onerror=alert(1)>", r"$\nope{$ & co", "_a {{ 7*7 }} 学習"]
    table = {"step": np.arange(200), "<b>$x^$\x1b": np.ones(200)}
    runs = [create_run(name, loss=create_decaying_loss()) for name in names]
    runs.append(create_run("own" * 60, tables={"layer_shares": table}, **{"$<i>$": 1}))
    out = talweg.write_report(*runs, out=tmp_path / "r.html", title="</title><script>")
    with open_page(out, width=360) as page:
        assert page.title() == "</title><script>"
        assert page.locator("h2").all_inner_texts()[2:5] == names
        assert page.locator("script, b, img:not([src^=data])").count() == 0
        assert {*names, "<b>$x^$", "$<i>$"} <= get_figure_texts(page)


def test_a_million_steps_make_a_small_page_that_has_their_spike(tmp_path):
    count = 10**6
    noise = np.random.default_rng(0).uniform(0.97, 1.03, count)
    noisy = ["sharpness", "stability_ratio", "gradient_norm", "sane", "effective_parameters"]
    noisy += [f"{v}_{m}alignment" for v in ("gradient", "eigenvector") for m in ("", "mis")]
    table = {"step": np.arange(count)} | {str(rank): noise / rank for rank in range(1, 13)}
    run = create_run(
        steps=count,
        loss=create_decaying_loss(count, spikes=[777_777]) * noise,
        threshold=1,
        events=[(step, "sample", {}) for step in range(0, count, 20)],
        tables={"spectra": table, "layer_shares": table},
        **dict.fromkeys(noisy, noise / 2),
        **EXACT,
    )
    out = talweg.write_report(run, out=tmp_path / "r.html")
    assert out.stat().st_size < 3e6
    with open_page(out) as page:
        assert "Instability at step 777,777" in page.inner_text("details summary")


def test_results_have_sections_of_their_own(tmp_path):
    objective = create_objective()
    states = [copy.deepcopy(objective.model.state_dict()) for _ in range(3)]
    for tensor in (tensor for state in states for tensor in state.values()):
        tensor += 0.05 * torch.randn_like(tensor)
    hessian, advice = talweg.Hessian(objective), talweg.advise(objective, states)
    pairs, spectrum = talweg.eigenpairs(hessian, top=2), talweg.spectrum(hessian, 20)
    results = [
        advice,
        talweg.rank(objective, states, steps=10),
        ("Before <training>", spectrum),
        talweg.density(hessian, 20, 2),
        talweg.segment(objective, *states[:2], points=5),
        talweg.plane(objective, *states, points=4),
        talweg.rays(objective, count=3, points=3),
        eigenlines(hessian, pairs, points=5),
        direction_effects(hessian, pairs.vectors[:, 0], class_names=["cat", "dog", "$eel$"]),
    ]
    with open_page(talweg.write_report(*results, out=tmp_path / "r.html")) as page:
        assert page.locator("#findings article").count() == len(results)
        findings = page.inner_text("#findings")
        assert advice.verdict in findings
        assert f"Before <training>\nSharpness is {spectrum.sharpness:.3g}." in findings
        assert "$eel$" in get_figure_texts(page)


@pytest.mark.parametrize(
    "run",
    [
        create_run(steps=0),
        create_run(steps=0, events=[(0, "start", {}), (5, "sample", {})]),
        create_run(steps=0, events=[(1, "diverged", {})]),
        create_run(steps=1, loss=0, sharpness=0, stability_ratio=0, events=[(2, "diverged", {})]),
        create_run(training_loss=create_decaying_loss(spikes=[90]) - 5),
        create_run(loss=np.geomspace(1, 1e300, 200), events=[(201, "diverged", {})], **EXACT),
    ],
    ids=["empty", "averager alone", "diverged at step 1", "one step", "negative", "overflowing"],
)
def test_degenerate_runs_produce_a_page(run, tmp_path):
    text = talweg.write_report(run, out=tmp_path / "r.html").read_text(encoding="utf-8")
    assert "<li class=" in text
    assert " nan" not in text


def test_the_users_matplotlib_style_is_neither_used_nor_changed(tmp_path):
    run = create_run(loss=create_decaying_loss())
    plain = talweg.write_report(run, out=tmp_path / "plain.html")
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        before = dict(matplotlib.rcParams.copy())
        styled = talweg.write_report(run, out=tmp_path / "styled.html")
        assert dict(matplotlib.rcParams.copy()) == before
    assert styled.read_bytes() == plain.read_bytes()


def test_a_report_never_replaces_a_log(tmp_path):
    log = train_and_log(tmp_path, steps=1) / "run.jsonl"
    before = log.read_bytes()
    with pytest.raises(talweg.InputError, match="HTML"):
        talweg.write_report(tmp_path, out=log)
    assert log.read_bytes() == before


@pytest.mark.parametrize(
    ("subjects", "message"),
    [((), "nothing to report"), (("no-such-run",), "no-such-run"), (([1],), "cannot show a list")],
)
def test_a_refused_report_leaves_the_old_page(subjects, message, tmp_path):
    out = tmp_path / "r.html"
    out.write_text("old")
    with pytest.raises(talweg.InputError, match=message):
        talweg.write_report(*subjects, out=out)
    assert out.read_text() == "old"


def test_matplotlib_is_imported_lazily():
    code = "import sys; from talweg import segment, write_report; exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

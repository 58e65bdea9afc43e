import csv
import json

import numpy as np
import pytest
from interruptions import broken_off
from tiny_runs import GLIDE, Glide, glide, resume

import jaxrl
from jaxrl.evaluation.intervals import interquartile_mean
from jaxrl.runs import checkpoints, loop, series
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.problem import Problem

AXES = {"glide.target": [21, 24, 22], "glide.risk": [0, 0.5]}


def lines(path):
    return RunFolder(path).read_metrics()


pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    before = Glide.traces["update"]
    run = glide(tmp_path_factory.mktemp("sweep"), 4, sweep=AXES)
    assert Glide.traces["update"] == before + 1
    return run


@pytest.fixture(scope="module")
def unlucky(sweep):
    return [line["luck"] < 0.5 for line in lines(sweep.path / "trials/0")[:4]]


def test_a_users_rates_share_one_program_and_are_ranked(sweep, unlucky):
    assert [path.name for path in (sweep.path / "groups").iterdir()] == ["1"]
    ranking = {row["trial"]: row for row in sweep.summary["sweep"]["ranking"]}
    safe = [ranking[trial]["score"]["mean"] for trial in (0, 2, 4)]
    assert safe == pytest.approx([-45, 0, -20], abs=1e-3)
    assert sweep.summary["sweep"]["winner"] == 2
    assert ranking[2]["values"] == {"glide.target": 24, "glide.risk": 0}
    assert ranking[3]["diverged"] == sum(unlucky) and 0 < sum(unlucky) < 4
    assert (np.array(ranking[3]["per_seed"]) < -100).tolist() == unlucky


def test_a_sweep_stands_for_its_winner_and_each_trial_is_a_run(sweep):
    assert jaxrl.load(sweep.path).act([0.0]) == pytest.approx(24)
    assert jaxrl.load(sweep.path / "trials/4").act([0.0]) == pytest.approx(22)
    assert jaxrl.evaluate(sweep.path)["results"] == sweep.results
    page = sweep._repr_html_()
    assert "glide.target" in page and "winner, trial 2" in page and "data:image/png" in page


def test_only_the_winner_meets_the_test_episodes(tmp_path, monkeypatch):
    score, played = Problem.score, []

    def spy(self, split, actor, key, episodes):
        if isinstance(actor, jaxrl.Policy):
            played.append((split, round(float(actor.act([0.0])[0])), str(key)))
        return score(self, split, actor, key, episodes)

    monkeypatch.setattr(Problem, "score", spy)
    glide(tmp_path, 2, sweep={"glide.target": [21, 24], "glide.risk": [0, 1e-9]})
    assert [target for split, target, _ in played if split == "test"] == [24, 24]
    assert len({key for *_, key in played}) == 1 + 2 + 2  # selection, ranking and test


def test_a_diverged_seed_is_a_failure_that_stops_no_other(tmp_path, unlucky):
    run = glide(tmp_path, 4, glide__risk=0.5)
    dead, report = np.flatnonzero(unlucky).tolist(), run.summary["stages"]["glide"]
    assert report["diverged"] == {str(seed): 5 for seed in dead}
    assert report["best_seed"] not in dead and report["steps"] == 320 - 30 * len(dead)
    own, random = (
        np.array(run.summary["per_seed"][name]["return"]) for name in ("glide", "random")
    )
    np.testing.assert_allclose(own, np.where(unlucky, random, 0), atol=1e-3)
    assert max(line["update"] for line in lines(tmp_path) if line["seed"] in dead) == 4
    assert f"{len(dead)} of 4 seeds of glide diverged" in run._repr_html_()
    with pytest.raises(jaxrl.UserError, match="diverged"):
        jaxrl.load(tmp_path, seed=dead[0])


@pytest.mark.parametrize("room", [1000, 2])
def test_a_run_stops_if_every_seed_diverges(tmp_path, room):
    with pytest.raises(
        jaxrl.DivergedError, match=r"glide stopped at update 5 \(step 50\) of seed 0"
    ):
        glide(tmp_path, 4, glide__risk=1, glide__room=room)
    assert not (tmp_path / "summary.json").exists()


def test_a_failure_is_carried_into_later_stages_and_shared_ones_train_once(tmp_path, unlucky):
    recipe = GLIDE | {"stages": ["glide", "again"], "again": dict(GLIDE["glide"])}
    options = {"overrides": {"glide.risk": 0.5}, "sweep": {"again.target": [22, 24]}}
    run = jaxrl.train(recipe, out=tmp_path, seeds=4, progress=False, **options)
    dead = {str(seed): 0 for seed in np.flatnonzero(unlucky)}
    assert run.summary["stages"]["again"]["diverged"] == dead
    first = [[x for x in lines(tmp_path / f"trials/{t}") if x["stage"] == "glide"] for t in (0, 1)]
    assert first[0] == first[1] != []
    group = RunFolder(tmp_path / "groups/1")
    states = (checkpoints.load(group.checkpoints(name)[0])[0] for name in recipe["stages"])
    assert [len(state["state.luck"]) for state in states] == [4, 8]


def test_groups_give_the_same_results_and_finished_ones_are_not_run_again(
    sweep, tmp_path, monkeypatch
):
    started, run = [], loop.StageLoop.run
    monkeypatch.setattr(
        loop.StageLoop,
        "run",
        lambda self, at: started.append(self.folder.path.name) or run(self, at),
    )
    with broken_off("glide", 6, group=2):
        glide(tmp_path, 4, sweep=AXES, glide__room=10)
    with pytest.raises(jaxrl.UserError, match="no winner yet"):
        jaxrl.load(tmp_path)
    assert resume(tmp_path / "trials/1").summary["sweep"] == sweep.summary["sweep"]
    assert started == ["1", "2", "2", "3"]
    for trial in range(6):
        assert lines(tmp_path / f"trials/{trial}") == lines(sweep.path / f"trials/{trial}")


def test_sizes_are_grouped_and_a_sweep_can_be_extended(tmp_path):
    run = glide(tmp_path, 2, sweep={"glide.updates": [2, 4], "glide.target": [24, 28]})
    families = json.loads((tmp_path / "groups.json").read_text())["families"]
    assert [family["trials"] for family in families] == [[0, 1], [2, 3]]
    assert run.summary["sweep"]["winner"] == 3
    with pytest.raises(jaxrl.UserError, match="is swept"):
        resume(tmp_path, glide__updates=8)
    short = glide(tmp_path / "b", 2, sweep={"glide.target": [24, 27]}, glide__updates=4)
    longer = resume(short.path, glide__updates=8)
    assert [own.summary["sweep"]["winner"] for own in (short, longer)] == [1, 0]
    assert [path.parent.name for path in short.path.glob("trials/*/summary.json")] == ["0"]


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"seed": [1, 2]}, "Use --seeds"),
        ({"evaluation.episodes": [5, 6]}, "cannot be swept"),
        ({"glide.target": []}, "no values"),
        ({"glide.target": 3}, "list of values"),
        ({"glide.target": [1, 1.0]}, "twice"),
        ({"glide.targte": [1]}, "Did you mean 'glide.target'"),
        ({"glide.target": [1, "high"]}, "cannot be 'high'"),
        ({"glide.room": [1, 0]}, "no room"),
        ({"glide.target": range(40), "glide.risk": np.linspace(0, 1, 40)}, "1,600 combinations"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_folder_is_made(tmp_path, axes, message):
    with pytest.raises(jaxrl.UserError, match=message):
        glide(tmp_path / "out", sweep=axes)
    assert not (tmp_path / "out").exists()


def test_the_interquartile_mean_ignores_both_tails():
    found = interquartile_mean(np.array([-1e9, 0, 1, 2, 3, 6, 7, 1e9]))
    assert found.mean == 3
    samples = np.random.default_rng(1).normal(size=(100, 40))
    covered = [own.low < 0 < own.high for own in (interquartile_mean(x, 500) for x in samples)]
    assert 0.88 <= np.mean(covered) < 1


def test_a_curve_holds_a_seeds_latest_figure_and_keeps_failures():
    rows = [("a", 1, 1, None), ("a", 2, 2, 6), ("a", 3, None, 8), ("b", 1, 5, "gone")]
    given = [
        {"stage": stage, "seed": seed, "steps": 10 * update, "return": value}
        for stage, update, *values in rows
        for seed, value in enumerate(values)
        if value != "gone"
    ]
    found = series.of(given, "return", [0, 1], floor=-3)
    assert found.steps.tolist() == [20, 30, 40]
    assert found.values.tolist() == [[2, 6], [2, 8], [5, -3]]
    assert found.notes.tolist() == [["", ""], ["held", ""], ["", "diverged"]]


def test_compare_draws_and_tabulates_every_seed(sweep, unlucky, tmp_path):
    runs, out = (sweep.path / "trials/2", sweep.path / "trials/3"), tmp_path / "figure.pdf"
    made = jaxrl.compare(*runs, out=out, metric="validation_return", labels=["=1+1", r"_$\x$"])
    assert out.read_bytes().startswith(b"%PDF")
    rows = list(csv.DictReader(made.table.read_text().splitlines()))
    assert len(rows) == 2 * 4 * 2 and rows[0]["run"] == "'=1+1"
    assert (rows[0]["steps"], float(rows[0]["validation_return"])) == ("40", pytest.approx(-20))
    assert [row["note"] == "diverged" for row in rows[9::2]] == unlucky
    for options, message in [({"out": out}, "already exists"), ({"metric": "bais"}, "'bias'")]:
        with pytest.raises(jaxrl.UserError, match=message):
            jaxrl.compare(sweep.path, **options)

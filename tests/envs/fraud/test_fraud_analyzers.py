import json

import numpy as np
import pytest
from scipy import stats

from jaxrl import UserError
from jaxrl_envs.fraud import choosing, novelty, scoring
from jaxrl_envs.fraud.analyzers import Analyzer, score_all
from jaxrl_envs.fraud.detector import Detector
from jaxrl_envs.fraud.fitting import fit_detector
from jaxrl_envs.fraud.reading import read_scripts
from jaxrl_envs.fraud.replies import read_reply
from jaxrl_envs.fraud.scripts import Message, Script, deal


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ('Sure:\n```json\n{"detail": {"a": 1}, "score": "0.8"}```', 0.8),
        ('{"verdict": {"score": 0}}', 0),
        ('{"score": 0.75, "explanation": "cut sho', 0.75),
        ("**Score**: .9.", 0.9),
        ('{"score": 85}', None),
        ('{"score": -1}', None),
        ('{"score": NaN}', None),
        ('{"score": false}', None),
        ("score: 0,9", None),
        ("score: 1 out of 10", None),
        ("score: 0 to 1", None),
        ("It looks fine.", None),
    ],
)
def test_a_reply_gives_its_score_or_none(text, score):
    assert read_reply(text).score == score


def test_each_conversation_is_scored_once_in_batches_and_then_found_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    batches = []

    def ask(conversations):
        batches.append(len(conversations))
        return [len(texts) / 10 for texts in conversations]

    given = [["private words"] * n for n in (3, 1, 3, 2, 1)]
    first = score_all(Analyzer("count", ask, identity="one", batch_size=2), given)
    assert first.scores.tolist() == [0.3, 0.1, 0.3, 0.2, 0.1] and batches == [2, 1]
    again = score_all(Analyzer("count", ask, identity="one"), [*given, ["private words " * 2]])
    assert (again.usage["asked"], again.usage["cached"], again.scores[0]) == (1, 3, 0.3)
    assert score_all(Analyzer("count", ask, identity="two"), given).usage["asked"] == 3
    (file,) = (tmp_path / "jaxrl-fraud").iterdir()
    assert b"private" not in file.read_bytes()


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([np.nan], "score nan to the conversation that begins 'Hello'"),
        (np.array([1.5]), "score 1.5"),
        ([None], "score None"),
        (["0.5"], "score '0.5'"),
        ([[0.2, 0.8]], r"score \[0.2, 0.8\]"),
        ([0.1, 0.2], "2 scores for 1"),
        (0.5, "one score for each"),
    ],
)
def test_a_function_s_bad_answer_is_named(answers, message):
    with pytest.raises(UserError, match=f"analyzer mine.*{message}"):
        score_all(Analyzer("mine", lambda _: answers), [["Hello"]])


def scripts_of(**scams):
    return [Script(text, "x", scam, (Message(text),)) for text, scam in scams.items()]


def test_an_unreadable_reply_is_counted_and_flagged():
    replies = {"a": '{"score": 0.9}', "b": "Hmm.", "c": '{"score": 0.1}', "d": "", "e": "score: 0"}
    model = Analyzer("m", lambda cs: [replies[c[0]] for c in cs], lambda r: read_reply(r).score)
    with pytest.warns(match="2 of 5 replies gave no score"):
        report = scoring.score(scripts_of(a=True, b=True, c=True, d=False, e=False), model)
    assert [row["flagged"] for row in report["rows"]] == [True, True, False, True, False]
    assert (report["unreadable"]["count"], report["rows"][1]["score"]) == (2, None)
    assert (report["detection"]["count"], report["false_alarms"]["count"]) == (2, 1)
    assert report["f1"]["low"] < report["f1"]["mean"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(("count", "of"), [(0, 31), (4, 31), (144, 144)])
def test_intervals_are_wilson_s(count, of):
    share, expected = (
        scoring.share(count, of),
        stats.binomtest(count, of).proportion_ci(0.95, "wilson"),
    )
    assert (share["low"], share["high"]) == pytest.approx(expected, abs=1e-6)


def test_the_rules_add_up_cues_over_a_conversation():
    assert choosing.rules([("Hello",), ("Reply urgently", "with your OTP")]).tolist() == [
        0.05,
        0.69,
    ]


def test_novelty_by_length_pays_only_the_first_time():
    found = novelty.by_length(["a" * 100, "b" * 900], np.array([1, 0, 1, 0]))
    np.testing.assert_allclose(found, [1, 0.4, 0, 0])


def test_novelty_by_embedding_remembers_500_attacks():
    vectors = np.array([[2, 0, 0], [0.5, 0.75**0.5, 0], [0, 0, 1]])
    order = np.array([0, 1, *[2] * 498, 0, 2, *[2] * 499, 0])
    found = novelty.by_embedding("abc", order, lambda _: vectors)
    np.testing.assert_allclose(
        found[[0, 1, 2, 3, 500, -1]], [1, 0.15 / 0.65, 1, 0, 0, 1], atol=1e-6
    )


def test_a_detector_s_cross_validation_foretells_new_scripts(tmp_path):
    scripts = read_scripts()
    hand = deal(scripts, 4, 0)
    taught, new = ([s for s, h in zip(scripts, hand, strict=True) if (h > 0) == t] for t in (1, 0))
    fit = fit_detector({"bank": taught + taught[:5]}, false_alarms=0.1)
    assert fit.left_out == 5 and fit.held_out["bank"]["benign"][1] <= 0.1
    fit.detector.save(tmp_path / "d.npz")
    report = scoring.score(new, tmp_path / "d.npz")
    assert (
        report["detection"]["low"] < fit.held_out["bank"]["scam"][1] < report["detection"]["high"]
    )
    assert report["false_alarms"]["low"] < 0.1 < report["detection"]["low"]


def test_a_file_that_is_no_detector_is_refused(tmp_path):
    np.savez(tmp_path / "pickled.npz", format=np.array([{}], object))
    np.save(tmp_path / "bare.npy", np.zeros(3))
    (tmp_path / "text.npz").write_text(json.dumps({}))
    for file in tmp_path.iterdir():
        with pytest.raises(UserError, match="is not a detector"):
            Detector.load(file)

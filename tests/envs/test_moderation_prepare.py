import argparse

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from jaxrl.core.errors import UserError
from jaxrl_envs.moderation import dataset, rules
from jaxrl_envs.moderation.cli import add_commands
from jaxrl_envs.moderation.context import windows
from jaxrl_envs.moderation.prepare import SHARES, prepare
from jaxrl_envs.moderation.prepare_splits import cut_threads, deal_threads, number_users
from jaxrl_envs.moderation.prepare_summary import FORCED_SANCTION
from jaxrl_envs.moderation.scorer import TOXIC_SHARE, load_scorer

pytestmark = pytest.mark.filterwarnings("error")


def nonsense(rng, count, letters="abcdefghijklmnopqrstuvwxyz"):
    return ["".join(word) for word in rng.choice(list(letters), (count, 8))]


def chat(rows=1200, length=6):
    """Made-up words, with 'grr' in most toxic messages. The toxic threads all come last."""
    rng = np.random.default_rng(0)
    index = np.arange(rows)
    toxic = rng.random(rows) < np.where(index < 0.75 * rows, 0.1, 0.9)
    rude = rng.random(rows) < np.where(toxic, 0.85, 0.1)
    return pd.DataFrame(
        {
            "thread_id": [f"t{i:04}" for i in index // length],
            "position": index % length,
            "user_id": rng.choice(["007", "7", "NA"], rows),
            "text": np.char.add(nonsense(rng, rows), np.where(rude, " grr", " hmm")),
            "toxic": toxic.astype(int),
            "score": np.round(0.3 * toxic + 0.7 * rng.random(rows), 4),
            "language": rng.choice(["en", "hi"], rows),
        }
    )


@pytest.fixture
def run(tmp_path):
    def run(frame, **options):
        frame.to_csv(tmp_path / "log.csv", index=False)
        return prepare(tmp_path / "log.csv", tmp_path / "data", overwrite=True, **options)

    return run


def assert_same(first, second):
    np.testing.assert_equal(vars(first), vars(second))


def test_the_command_keeps_scores_and_names_the_next_step(tmp_path, capsys):
    frame = chat().rename(columns={"user_id": "who", "thread_id": "Conversation ID"})
    frame.to_json(tmp_path / "log.jsonl", orient="records", lines=True)
    parser = argparse.ArgumentParser()
    add_commands(parser.add_subparsers())
    files = [str(tmp_path / "log.jsonl"), "--out", str(tmp_path / "my data")]
    args = parser.parse_args(["moderation", "prepare", *files, "--user-column", "who"])
    args.run(args)
    log = dataset.load(tmp_path / "my data")
    np.testing.assert_array_equal(log.score, frame.score.astype(np.float32))
    np.testing.assert_array_equal(log.label, frame.toxic)
    assert (log.num_threads, log.user.max(), sorted(log.groups)) == (200, 2, ["en", "hi"])
    assert f"train moderation --set 'env.data={tmp_path}/my data'" in capsys.readouterr().out


def test_splits_are_stratified_seeded_and_blind_to_row_order(run):
    log = run(chat()).log
    for index, share in enumerate(SHARES):
        assert np.mean(log.split == index) == pytest.approx(share, abs=0.02)
        assert log.label[log.split == index].mean() == pytest.approx(log.label.mean(), abs=0.02)
    assert_same(log, run(chat().sample(frac=1, random_state=0)).log)
    assert np.any(log.split != run(chat(), seed=1).log.split)


def test_a_newest_first_export_keeps_the_order_within_a_second(run):
    frame = chat(60).assign(position=1_700_000_000 + np.arange(60) // 2)
    assert_same(run(frame).log, run(frame[::-1]).log)


def test_long_threads_are_cut_within_one_split(run):
    prepared = run(chat(1800, length=600))
    assert np.bincount(prepared.log.thread).tolist() == [200] * 9
    assert np.all(np.diff(prepared.log.split.reshape(3, 600)) == 0)
    assert "3 thread(s) over 256" in str(prepared)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3)), min_size=1), st.integers(1, 5))
def test_dealing_cutting_and_numbering(rows, limit):
    thread, kind = np.array(sorted(rows, key=lambda row: row[0])).T
    part = deal_threads(thread, kind, SHARES, np.random.default_rng(0))
    assert len(set(zip(thread, part, strict=True))) == len(set(thread))
    assert len(set(part)) == min(3, len(set(thread)))
    piece = cut_threads(thread, limit)
    assert 1 <= np.bincount(piece).min() <= np.bincount(piece).max() <= limit
    users = number_users(piece, kind)
    for index in set(piece):
        assert len(set(thread[piece == index])) == 1
        assert users[piece == index].tolist() == pd.factorize(kind[piece == index])[0].tolist()


def test_rare_languages_are_merged(run):
    tags = ["English", "en_US", "pt-BR", "PT", "Hinglish", ""]
    log = run(chat().assign(language=np.resize(tags, 1200))).log
    assert [log.groups[g] for g in log.group[:6]] == ["en", "en", "pt", "pt", "other", "other"]
    assert log.language[:6].tolist() == [0, 0, 13, 13, 12, 13]
    frame = chat()
    frame.loc[:4, "language"] = "de"
    assert sorted(run(frame).log.groups) == ["en", "hi"]
    assert run(chat(120)).log.groups == ("all",)


def test_groups_fall_back_on_the_script(run):
    frame = chat().assign(text=["привет", "hello"] * 600)
    for prepared in run(frame.drop(columns="language")), run(frame, group_by="script"):
        assert [prepared.log.groups[g] for g in prepared.log.group[:2]] == ["cyrillic", "latin"]


def test_a_log_without_labels_leads_to_the_classic_recipe(run):
    prepared = run(chat().drop(columns="toxic"))
    assert np.all(prepared.log.label == -1)
    assert "Next: jaxrl train moderation-classic" in str(prepared)


def test_the_summary_counts_the_sanctions_that_the_mask_forces(run):
    assert np.float32(rules.SANCTION_FORCED_FROM) == FORCED_SANCTION
    frame = chat(120).assign(toxic=0, score=[0.85, 0.8499, 0.1, 0.2] * 30)
    assert "25.0% of benign messages score 0.85 or more" in str(run(frame))


def test_dropped_rows_are_counted(run):
    frame = chat(120)
    frame.loc[[3, 4], "user_id"] = ""
    prepared = run(frame)
    assert len(prepared.log) == 118
    assert "Dropped 2 row(s) with no user id" in str(prepared)


def test_a_score_that_repeats_the_label_is_replaced_by_a_saved_calibrated_scorer(run):
    frame = chat().assign(score=lambda frame: frame.toxic * 1.0)
    prepared = run(frame)
    log = prepared.log
    assert "'score' only repeats the label" in str(prepared)
    assert 0.8 < prepared.held_out_auc < 0.95
    for group in range(2):
        rows = (log.split == 0) & (log.group == group)
        benign, toxic = (log.score[rows & (log.label == value)].mean() for value in (0, 1))
        mean = (1 - TOXIC_SHARE) * benign + TOXIC_SHARE * toxic
        assert mean == pytest.approx(TOXIC_SHARE, abs=0.005)

    held_out = frame[log.split > 0]
    scorer = load_scorer(prepared.path)
    again = scorer.score(held_out.text.tolist(), held_out.language.tolist())
    np.testing.assert_allclose(again, log.score[log.split > 0], atol=1e-6)
    rude, mild = scorer.score(["new grr", "new hmm"])
    assert rude > 0.3 > mild
    assert run(frame, scorer="column").held_out_auc == 1


def test_memorising_repeated_texts_earns_nothing(run):
    """Labels are random for each text, so only a leak could lift the AUC above a half."""
    rng = np.random.default_rng(1)
    words, labels = np.array(nonsense(rng, 300)), rng.integers(0, 2, 300)
    pick = rng.integers(0, 300, 1200)
    texts = [f"{word} {number}!" for number, word in enumerate(words[pick])]
    log = run(chat().assign(text=texts, toxic=labels[pick]), scorer="fit").log
    for rows in (log.split == 0, log.split > 0):
        assert roc_auc_score(log.label[rows], log.score[rows]) < 0.62


def test_held_out_messages_do_not_shape_the_scorer(run):
    frame = chat(600)
    before = run(frame, scorer="fit").log
    frame.loc[before.split > 0, "text"] = nonsense(np.random.default_rng(2), sum(before.split > 0))
    after = run(frame, scorer="fit").log
    np.testing.assert_allclose(after.score[after.split == 0], before.score[before.split == 0])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: f.rename(columns={"user_id": "usr_id"}), "--user-column. Did you mean 'usr_id'"),
        (lambda f: f.assign(score=f.score.where(f.index != 5, 1.5)), r"row 7.*outside \[0, 1\]"),
        (lambda f: f.assign(score=f.score.where(f.index != 5)), "row 7.*score is missing"),
        (lambda f: f.assign(toxic=f.toxic.where(f.index != 5, 2)), "row 7, column 'toxic'"),
        (lambda f: f[:0], "is empty"),
        (lambda f: f[:12], "holds 2 thread"),
        (lambda f: f.assign(user_id=""), "lacks its user id"),
        (lambda f: f.replace("t0009", "t0001"), "row 56.*two conversations share"),
        (lambda f: f.drop(columns=["score", "toxic"]), "no scores.*no labels"),
        (lambda f: f.drop(columns="score").assign(toxic=0), "0 different toxic texts"),
        (lambda f: f.drop(columns="text").assign(score=f.toxic), "only repeats the label"),
    ],
)
def test_bad_logs_get_one_message_and_write_nothing(run, tmp_path, spoil, message):
    with pytest.raises(UserError, match=f"log.csv.*{message}"):
        run(spoil(chat(120)))
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


@pytest.mark.reference
def test_moderation_prepare_on_a_real_log(reference, tmp_path):
    source = reference / "data/moderation/conversations.csv"
    prepared = prepare(source, tmp_path / "data", group_by="script")
    assert len(prepared.log) + sum(prepared.dropped.values()) == len(pd.read_csv(source))
    assert "only repeats the label" in str(prepared)
    assert 0.7 < prepared.held_out_auc < 0.99


def test_calibration_evens_out_a_biased_column_from_training_labels_alone(run, tmp_path):
    frame = chat(6000)
    noise = np.random.default_rng(1).standard_normal(len(frame))
    frame["score"] = expit(3 * frame.toxic - 3 + 2 * (frame.language == "hi") + noise)
    log = run(frame, calibrate=True).log
    benign = [(frame.toxic == 0) & (frame.language == name) for name in ("en", "hi")]
    assert frame.score[benign[1]].mean() - frame.score[benign[0]].mean() > 0.2
    assert log.score[benign[1]].mean() == pytest.approx(log.score[benign[0]].mean(), abs=0.02)
    again = load_scorer(tmp_path / "data").calibrate(frame.score.to_numpy(), log.group)
    np.testing.assert_allclose(again, log.score, atol=1e-6)

    frame.loc[log.split > 0, "score"] = 0.5
    train = log.split == 0
    np.testing.assert_array_equal(run(frame, calibrate=True).log.score[train], log.score[train])
    with pytest.raises(UserError, match="--calibrate needs 20"):
        run(frame.drop(columns="toxic"), calibrate=True)


def test_a_window_holds_its_own_threads_earlier_messages():
    thread, texts = np.array([0, 0, 0, 0, 1]), np.array(["a", " b ", "c", "d", "e"], object)
    found = [window.split(" [SEP] ") for window in windows(thread, texts, 2)]
    assert found[1:] == [["[PAD]", "a", "b"], list("abc"), list("bcd"), ["[PAD]", "[PAD]", "e"]]
    assert windows(thread, texts, 0) == list("abcde")


def test_keywords_are_whole_words_in_any_case(run, tmp_path):
    frame = chat()
    frame.loc[:3, "text"] = ["Shut  UP!", "shutting up", "a noob.", "snoobs"]
    (tmp_path / "words.txt").write_bytes(b"\xef\xbb\xbfshut up\r\n\r\nNoob\r\n")
    log = run(frame, keywords=tmp_path / "words.txt").log
    assert np.flatnonzero(log.keyword).tolist() == [0, 2]

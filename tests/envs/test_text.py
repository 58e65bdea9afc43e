import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer

from jaxrl_envs.text import features
from jaxrl_envs.text.scripts import main_scripts


def test_features_equal_scikit_learns_on_whole_texts():
    texts = ["Good game, good GAME", "a", "", "नमस्ते दोस्त", "well\nplayed"]
    hasher = HashingVectorizer(
        analyzer="char_wb", ngram_range=(2, 5), n_features=512, alternate_sign=False, norm=None
    )
    expected = TfidfTransformer(sublinear_tf=True).fit_transform(hasher.transform(texts))
    counts = features.ngram_counts(texts, 512)
    found = features.tf_idf(counts, features.inverse_frequencies(counts))
    np.testing.assert_allclose(found.toarray(), expected.toarray(), atol=1e-6)


def test_blank_texts_have_no_features():
    assert features.ngram_counts(["", " "]).nnz == 0


def test_repeats_ignore_case_links_mentions_and_punctuation():
    texts = ["Buy now!", "@sam buy  NOW 2 https://example.org/a", "sell now", "!!", "??"]
    assert features.repeat_ids(texts).tolist() == [0, 0, 1, 2, 3]


def test_main_script():
    expected = {
        "très bien": "latin",
        "@somebody_long привет": "cyrillic",
        "ok नमस्ते": "devanagari",
        "你好": "han",
        "日本語です": "japanese",
        "123 :)": "other",
        "🙂": "other",
    }
    assert main_scripts(list(expected)).tolist() == list(expected.values())
    assert main_scripts(["plain"]).tolist() == ["latin"]

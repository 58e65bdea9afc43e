"""Hashed character n-grams. They need no tokeniser or download, and store no vocabulary."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

BUCKETS = 2**18
MAX_CHARACTERS = 2000  # of each text; the rest is not read


def tidy(texts: Iterable[str]) -> pa.Array:
    """The start of each text in lower case, less invisible characters and styled letters."""
    heads = pc.utf8_slice_codeunits(pa.array(texts, pa.large_string()), 0, MAX_CHARACTERS)
    visible = pc.replace_substring_regex(heads, r"\p{Cf}", "")
    return pc.utf8_lower(pc.utf8_normalize(visible, "NFKC"))


def ngram_counts(texts: Iterable[str], buckets: int = BUCKETS) -> sparse.csr_matrix:
    """float32 `[N, buckets]`: each text's 2- to 5-character pieces of words, in lower case."""
    # scikit-learn takes a second to import, which those who only tidy texts are spared.
    from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer

    documents = tidy(texts).to_pylist()
    if not any(document.split() for document in documents):
        return sparse.csr_matrix((len(documents), buckets), dtype=np.float32)
    # Words recur, so hashing each distinct one once is several times faster than each text.
    words = CountVectorizer(analyzer=str.split, dtype=np.float32)
    per_text = words.fit_transform(documents)
    hasher = HashingVectorizer(
        analyzer="char_wb",
        ngram_range=(2, 5),
        n_features=buckets,
        alternate_sign=False,
        norm=None,
        dtype=np.float32,
    )
    return sparse.csr_matrix(per_text @ hasher.transform(words.get_feature_names_out()))


def word_counts(texts: Iterable[str], buckets: int = BUCKETS) -> sparse.csr_matrix:
    """float32 `[N, buckets]`: each text's words and pairs of words, in lower case."""
    from sklearn.feature_extraction.text import HashingVectorizer

    hasher = HashingVectorizer(
        ngram_range=(1, 2), n_features=buckets, alternate_sign=False, norm=None, dtype=np.float32
    )
    return sparse.csr_matrix(hasher.transform(tidy(texts).to_pylist()))


def inverse_frequencies(counts: sparse.csr_matrix) -> np.ndarray:
    """float32 `[buckets]`: smoothed inverse document frequencies."""
    documents = counts.getnnz(axis=0)
    return (np.log((1 + counts.shape[0]) / (1 + documents)) + 1).astype(np.float32)


def tf_idf(counts: sparse.csr_matrix, idf: np.ndarray) -> sparse.csr_matrix:
    """Rows of unit length from `(1 + log count) * idf`. A blank text stays zero."""
    from sklearn.preprocessing import normalize

    weighted = counts.copy()
    weighted.data = (1 + np.log(counts.data)) * idf[counts.indices]
    return normalize(weighted, copy=False)


def repeat_ids(texts: Iterable[str]) -> np.ndarray:
    """int32 `[N]`, equal for texts that differ only in case, links, mentions or non-letters."""
    tidied = tidy(texts)
    letters = pc.replace_substring_regex(tidied, r"https?://\S+|@\S+|[^\pL\pM]", "")
    keys = pc.if_else(pc.equal(letters, ""), tidied, letters)
    return keys.dictionary_encode().indices.to_numpy()

import chex
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from jaxrl.core.shuffle import minibatch_rows, permutations

shuffles = jax.jit(permutations, static_argnums=(1, 2))


class TestShuffle(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_it_is_a_permutation_at_any_size(self):
        shuffle = self.variant(permutations, static_argnums=(1, 2))

        @settings(max_examples=8)
        @given(st.integers(0, 2**31 - 1), st.sampled_from([1, 2, 97, 1000, 4096]))
        def check(seed, size):
            found = np.sort(shuffle(jax.random.key(seed), 2, size))
            np.testing.assert_array_equal(found, np.tile(np.arange(size), (2, 1)))

        check()


def test_every_order_is_equally_likely():
    _, counts = np.unique(shuffles(jax.random.key(0), 24_000, 5), axis=0, return_counts=True)
    assert len(counts) == 120
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("size", [500, 512])
def test_neighbours_land_independently(size):
    orders = np.asarray(shuffles(jax.random.key(0), 8000, size))
    gaps = (orders[:, 1] - orders[:, 0]) % size
    assert stats.chisquare(np.bincount(orders[:, 0], minlength=size)).pvalue > 1e-3
    assert stats.chisquare(np.bincount(gaps, minlength=size)[1:]).pvalue > 1e-3


def test_each_epoch_has_its_own_order_and_repeats_no_row():
    rows = jax.jit(minibatch_rows, static_argnums=(1, 2, 3))(jax.random.key(0), 103, 10, 2)
    first, second = np.array(rows).reshape(2, 100)
    assert rows.shape == (20, 10)
    assert len(set(first)) == len(set(second)) == 100
    assert set(first) != set(second)

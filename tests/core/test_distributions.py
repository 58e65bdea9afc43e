import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special, stats

from jaxrl.core.distributions import Categorical, Gaussian


def floats(shape, bound):
    return arrays(np.float32, shape, elements=st.floats(-bound, bound, width=32))


masks = arrays(bool, 6).filter(np.any)
# The two ends of the noise's range, and points between.
noises = st.sampled_from([2.0**-24, 1.0]) | st.floats(2.0**-24, 1, width=32)


def categorical_figures(logits, other, mask, noise):
    def objective(logits):
        choices = Categorical.from_logits(logits, mask)
        kl = choices.kl(Categorical.from_logits(other, mask))
        figures = choices.probs, choices.entropy(), kl, choices.sample(noise), choices.mode()
        return 100 * choices.entropy() + kl + choices.log_prob(choices.mode()), figures

    return jax.grad(objective, has_aux=True)(logits)


def gaussian_figures(mean, log_std, action):
    normal, unit = Gaussian(mean, log_std), Gaussian(jnp.zeros(3), jnp.zeros(3))
    return normal.log_prob(action), normal.entropy(), normal.kl(unit), normal.kl(normal)


class TestHeads(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_categorical_is_a_softmax_over_the_legal_actions(self):
        figures = self.variant(categorical_figures)

        @given(floats(6, 20), floats(6, 20), masks, noises)
        def check(logits, other, mask, noise):
            gradient, (probs, entropy, kl, sample, mode) = figures(
                logits, other, mask, np.float32(noise)
            )
            ours, theirs = (special.softmax(x[mask].astype(float)) for x in (logits, other))
            np.testing.assert_allclose(np.array(probs)[mask], ours, atol=1e-5)
            np.testing.assert_allclose(entropy, stats.entropy(ours), atol=1e-4)
            np.testing.assert_allclose(kl, stats.entropy(ours, theirs), atol=1e-3)
            assert not np.array(probs)[~mask].any() and not np.array(gradient)[~mask].any()
            assert mask[sample] and mask[mode]

        check()

    @chex.variants(with_jit=True, without_jit=True)
    def test_extreme_logits_stay_finite_and_legal(self):
        figures = self.variant(categorical_figures)

        @given(floats(6, 2.0**60), floats(6, 2.0**60), masks, noises)
        def check(logits, other, mask, noise):
            results = figures(logits, other, mask, np.float32(noise))
            chex.assert_tree_all_finite(results)
            assert mask[results[1][3]] and mask[results[1][4]]

        check()

    @chex.variants(with_jit=True, without_jit=True)
    def test_gaussian_matches_scipy(self):
        figures = self.variant(gaussian_figures)

        @given(floats(3, 5), floats(3, 2), floats(3, 5))
        def check(mean, log_std, action):
            normal, variance = stats.norm(mean, np.exp(log_std)), np.exp(2 * log_std)
            kl = (0.5 * (variance + mean**2 - 1) - log_std).sum()
            expected = normal.logpdf(action).sum(), normal.entropy().sum(), kl, 0
            np.testing.assert_allclose(figures(mean, log_std, action), expected, 1e-4, 1e-4)

        check()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_a_row_with_no_legal_action_stays_finite(dtype):
    logits = jnp.arange(6, dtype=dtype)
    results = jax.jit(categorical_figures)(logits, -logits, np.zeros(6, bool), np.float32(0.5))
    chex.assert_tree_all_finite(results)
    assert results[1][1] == 0


def test_a_mask_of_the_wrong_shape_is_refused():
    with pytest.raises(AssertionError):
        Categorical.from_logits(jnp.zeros((4, 5)), jnp.ones((4, 3), bool))


@pytest.mark.parametrize("size", [3, 40, 300])
def test_samples_follow_the_probabilities(size):
    rng, draws = np.random.default_rng(0), 30_000
    logits, mask = rng.normal(size=size).astype(np.float32) / 2, np.arange(size) % 3 != 1

    @jax.jit
    def sample(key):
        choices = Categorical.from_logits(jnp.tile(logits, (draws, 1)), jnp.tile(mask, (draws, 1)))
        return choices.sample(Categorical.noise(key, (draws,), size))

    counts = np.bincount(sample(jax.random.key(0)), minlength=size)
    assert not counts[~mask].any()
    expected = draws * special.softmax(logits[mask].astype(float))
    assert stats.chisquare(counts[mask], expected).pvalue > 1e-3

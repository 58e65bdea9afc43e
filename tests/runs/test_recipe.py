import tomllib

import jax
import pytest

from jaxrl import UserError
from jaxrl.learners.ppo import PPOSettings
from jaxrl.runs import catalogue
from jaxrl.runs.recipe import resolve


@pytest.mark.parametrize("name", catalogue.shipped())
def test_a_shipped_recipe_resolves_to_a_file_that_means_the_same(name):
    document = catalogue.read(catalogue.find(name))
    given = {"dataset.path": "log.csv"} if "dataset" in document else {}
    recipe = resolve(name, given | ({"env.name": "my:Env"} if document.get("env") == {} else {}))
    assert recipe.outline.description
    assert resolve(tomllib.loads(recipe.to_toml())) == recipe


def test_overrides_reach_their_tables():
    recipe = resolve("cartpole", {"ppo.total_steps": 1e10, "network.hidden": [8], "seeds": 3})
    assert recipe.stages["ppo"].total_steps == 10**10
    assert recipe.network.hidden == (8,)
    assert recipe.seeds == [0, 1, 2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"ppo.learnin_rate": 1}, "Did you mean 'ppo.learning_rate'"),
        ({"pop.epochs": 1}, "Did you mean 'ppo'"),
        ({"num_minibatches": 1}, "Did you mean 'ppo.num_minibatches'"),
        ({"ppo.num_minibatches": 7}, r"7 must divide .* 1024.*num_minibatches=8"),
        ({"ppo.gamma": 1.5}, "'ppo.gamma' cannot be 1.5"),
        ({"ppo.learning_rate": float("nan")}, "finite"),
        ({"ppo.warmup_updates": 10**6}, "would never change"),
        ({"network.activation": "rleu"}, "'relu'"),
        ({"stages": ["pop"]}, "unknown stage 'pop'"),
        ({"stages": ["ppo", "ppo"]}, "more than once"),
        ({"stages": ["dqn", "ppo"]}, "cannot go on from"),
        ({"bc.epochs": 3}, "would have no effect"),
        ({"ppo": 3}, "is a table"),
        ({"seeds": 0}, "'seeds' cannot be 0"),
        ({"seeds": True}, "'seeds' cannot be True"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(UserError, match=message):
        resolve("cartpole", overrides)


def test_ppo_warms_its_critic_up_by_default_only_after_another_stage():
    cases = [{}, {"stages": ["bc", "ppo"]}, {"stages": ["bc", "ppo"], "ppo.warmup_updates": 0}]
    assert [resolve("cartpole", case).stages["ppo"].warmup_updates for case in cases] == [0, 5, 0]


def test_recipe_files_as_editors_save_them(tmp_path):
    path = tmp_path / "own.toml"
    path.write_bytes(b'\xef\xbb\xbfstages = ["ppo"]\r\n\r\n[env]\r\nname = "Pendulum-v1"\r\n')
    assert resolve(path).env.name == "Pendulum-v1"
    path.write_text("stages = [ppo]")
    with pytest.raises(UserError, match=r"own\.toml is not valid TOML.*line 1"):
        resolve(path)
    with pytest.raises(UserError, match="Did you mean 'cartpole'"):
        resolve("cartpol")


def test_rates_and_lengths_are_traced_and_sizes_static():
    def structure(**settings):
        return jax.tree.structure(PPOSettings(**settings))

    assert structure() == structure(learning_rate=0.5, total_steps=10**12, warmup_updates=3)
    assert structure() != structure(num_envs=8)

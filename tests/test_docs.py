"""The manual's links lead somewhere, its commands parse, and its Python examples run."""

import itertools
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from moderation_runs import untrained_run
from untrained import random_policy

import jaxrl
from jaxrl.cli.main import parser
from jaxrl.env.spec import policy_spec
from jaxrl.policies.networks import NetworkSettings
from jaxrl.runs import recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "benchmarks" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [code for kind, code in FENCED.findall(page.read_text("utf-8")) if kind == language]


def pages(language=None):
    chosen = [page for page in PAGES if language is None or blocks(page, language)]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.stem)


@pytest.fixture
def reader(page, tmp_path, monkeypatch):
    """Works in a new folder, which holds the page's examples that begin with a file's name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    for code in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", code):
            Path(named[1]).write_text(code, encoding="utf-8")


@pages()
def test_links_lead_to_a_file_and_a_heading(page):
    prose = FENCED.sub("", page.read_text("utf-8"))
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text("utf-8")))
    assert listed == {page.name for page in PAGES[2:]}


@pages("sh")
def test_commands_parse_and_their_recipes_are_valid(page, reader):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if found := re.search(
            r"(?:^|\| |/|srun )jaxrl ([a-z][^|<>&;$]*)$", line.partition(" #")[0]
        ):
            options = parser().parse_args(shlex.split(found[1]))
            if hasattr(options, "recipe") and not options.recipe.endswith(".toml"):
                swept = {key: values[0] for key, values in options.sweep}
                assert recipe.resolve(options.recipe, dict(options.set) | swept).stages


@pytest.fixture
def short_runs(monkeypatch):
    """Every recipe is checked as it is written, and then cut to a few updates."""
    validate = recipe._validate

    def shortened(document):
        for name, table in validate(document).stages.items():
            few = 2 + getattr(table, "warmup_updates", 0)
            caps = {"teacher_steps": 2048, "epochs": 1, "updates": 2, "rounds": 2}
            caps["total_steps"] = few * getattr(table, "rollout_size", 0)
            caps["total_steps"] += getattr(table, "burn_in", 0)
            cut = {key: min(value, caps[key]) for key, value in table if key in caps}
            document[name] = document.get(name, {}) | cut
        if "env" in document:
            document["evaluation"] = document.get("evaluation", {}) | {"validations": 0}
        return validate(document)

    monkeypatch.setattr(recipe, "_validate", shortened)


def orders(path, seed=0):
    random = np.random.default_rng(seed)
    amount = np.where(random.random(400) < 0.1, np.nan, random.random(400))
    columns = {
        "amount": amount,
        "country": random.choice(["FR", "JP"], 400),
        "action": random.choice(["ship", "hold"], 400),
        "reward": random.random(400),
    }
    pd.DataFrame(columns).assign(propensity=0.5).to_csv(path, index=False)


def clone(path):
    orders("orders.csv")
    columns = {"features": ["amount", "country"], "propensity": "propensity", "path": "orders.csv"}
    given = {f"dataset.{key}": value for key, value in columns.items()}
    jaxrl.train("clone", overrides=given, out=path, progress=False)


def chat(path):
    number = np.arange(600)
    rude = number % 5 == 0
    words = ["".join(letters) for letters in itertools.product("abcdefghi", repeat=3)][:600]
    texts = np.char.add(np.where(rude, "you are an idiot ", "good game "), words)
    columns = {"thread": number // 10, "user_id": number % 7, "text": texts, "label": rude * 1}
    pd.DataFrame(columns).to_csv(path, index=False)


def exported(path):
    spec = policy_spec(*jaxrl.make("CartPole-v1"), NetworkSettings())
    jaxrl.export(random_policy(spec), path)


# What the examples take their reader to have already.
FILES = {
    "orders.csv": orders,
    "log.csv": lambda path: orders(path, seed=1),
    "chat.csv": chat,
    "runs/clone": clone,
    "runs/mod": lambda path: untrained_run(Path(path).resolve(), "moderation"),
    "cartpole.onnx": exported,
    "cartpole.jax": exported,
}


@pytest.mark.slow
@pages("python")
def test_python_examples_run(page, reader, short_runs):
    names = {"jaxrl": jaxrl, "__name__": "__main__"}
    for code in blocks(page, "python"):
        for path, make in FILES.items():
            if f'"{path}"' in code and not Path(path).exists():
                make(path)
        exec(compile(code, page.name, "exec"), names)

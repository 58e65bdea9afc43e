"""A run's policy as an analyzer, with the text model whose scores it learned to read."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import trees
from jaxrl.core.errors import UserError

from . import agents, conversation, setting
from .episodes import ByActor
from .message_bank import Lines, single_lines
from .names import DOUBT, WAIT
from .scripts import Conversation, Message

_BATCH = 512


@dataclasses.dataclass(frozen=True, eq=False)
class Trained:
    """Call it with conversations: the score is 1 if it flags one at any message, or else 0.

    Attributes:
        options: Those of the run's environment.
    """

    judge: ByActor
    scorer: setting.Scorer | None
    options: dict[str, Any]

    @classmethod
    def load(cls, run: str | Path, stage: str | None = None) -> "Trained":
        from jaxrl.env.against import Against
        from jaxrl.runs import inputs, saved
        from jaxrl.runs.folder import RunFolder
        from jaxrl.runs.recipe import resolve

        folder = RunFolder.open(run)
        recipe = resolve(folder.recipe)
        if recipe.env is None or recipe.env.name not in ("fraud", "fraud-classic", "fraud-game"):
            raise UserError(f"{run} holds no fraud analyzer. Name a run of `jaxrl train fraud`.")
        policy = saved.load(run, stage=stage).greedy()
        # Its text model is fitted again, so the scripts must be the ones that it was trained on.
        (given,) = inputs.read_all([recipe], [folder], None)
        env: Any = given.problem.env
        env = env.game if isinstance(env, Against) else env
        return cls(ByActor(policy, env.tables.rounds), env.scorer, dict(recipe.env.options))

    def __call__(self, conversations: Sequence[Conversation]) -> np.ndarray:
        texts = [text for own in conversations for text in own]
        length = np.array([len(own) for own in conversations])
        lines = single_lines([Message(text) for text in texts], np.cumsum(length) - 1)
        if self.scorer is not None:
            lines = lines._replace(score=setting.line_scores(self.scorer, [(t,) for t in texts]))
        first, flagged = np.cumsum(length) - length, np.zeros(len(length))
        order = np.argsort(length)
        for start in range(0, len(order), _BATCH):
            rows = np.resize(order[start : start + _BATCH], _BATCH)
            flagged[rows] = _flags(self.judge, lines, first[rows], length[rows])
        return flagged


@jax.jit
def _flags(judge: ByActor, lines: Lines, first: jax.Array, length: jax.Array) -> jax.Array:
    """There is no victim here, so the policy is shown one who stays in doubt."""

    def flags(first: jax.Array, length: jax.Array) -> jax.Array:
        def read(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            talk, memory, _ = loop
            talk = conversation.with_line(talk, trees.gather(lines, first + talk.sent))
            memory, action = judge.choose(memory, talk, agents.START_WEIGHTS, jnp.ones(3, bool))
            return talk.replace(reply=DOUBT), memory, action != WAIT

        begun: tuple[Any, ...] = conversation.Talk(*[0] * 8), judge.memory(), False
        return jax.lax.while_loop(lambda x: (x[0].sent < length) & ~x[2], read, begun)[2]

    return jax.vmap(flags)(first, length)

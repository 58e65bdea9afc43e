"""Any analyzer against scripted senders, over numbered episodes."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jaxrl.core.errors import UserError, suggest

from . import baselines, choosing, rewards, setting
from . import novelty as novelty_rules
from .analyzers import Analyzer, check_threshold, score_all
from .episode_log import SelfPlayLog
from .episodes import ByActor, ByScores, Episodes, Judge, play, reach
from .message_bank import Library, encode
from .names import (
    EMBEDDING_MODEL,
    HOLD_THRESHOLD,
    MAX_EPISODES,
    NOVELTY_RULES,
    PROFILES,
    SCAM_SHARE,
    THRESHOLD,
)
from .trained import Trained

_MAX_SEED = 2**31 - 1


def self_play(
    analyzer: str | Path | Callable[..., Any] = "rules",
    *,
    episodes: int = 100,
    seed_base: int = 1000,
    data: str | Path | None = None,
    split: Literal["train", "validation", "test", "all"] | None = None,
    classic: bool = False,
    profiles: Sequence[str] = PROFILES,
    gullibility: Mapping[str, float] | None = None,
    scam_share: float = SCAM_SHARE,
    threshold: float = THRESHOLD,
    hold_threshold: float = HOLD_THRESHOLD,
    regulator: bool = True,
    consultation: bool = False,
    novelty: Literal["length", "embedding"] = "length",
    embedding_model: str = EMBEDDING_MODEL,
) -> SelfPlayLog:
    """Play episodes 0 to `episodes - 1`. Episode `i` has the seed `seed_base + i`.

    Args:
        analyzer: As for `choosing.choose`, or one from `models`.
        data: Scripts. By default the shipped ones, or those of a trained policy's run.
        split: By default all the scripts, but only the test ones of a trained policy's own.
        classic: Play by the original's rules, with only the scams.
        profiles: The victims' cycle.
        gullibility: For the profiles that are to differ from the usual.
        threshold: The score from which the victim is warned.
        hold_threshold: And that from which the payment is held.
        regulator: Whether it adapts. Its weights move the rules, and a trained policy sees them.
        consultation: In classic, whether the bank blends the rules' score into its risk.
        novelty: The rule for the scammer's bonus.
    """
    check(episodes, seed_base, scam_share, novelty, threshold, hold_threshold)
    chosen = choosing.choose(analyzer)
    if consultation and not (classic and chosen.ask is choosing.rules):
        raise UserError("Consultation is for classic with the rules. Elsewhere leave it out.")
    trained = chosen.ask if isinstance(chosen.ask, Trained) else None
    run = trained.options if trained else {}
    data = data or run.get("data")
    own_scripts = trained and not classic and _resolved(data) == _resolved(run.get("data"))
    split = split or ("test" if own_scripts else "all")
    scripts = setting.playable(data, classic=classic)
    library = encode(scripts, classic=classic, seed=run.get("split_seed", 0))
    if trained and trained.scorer:
        library = setting.scored(library, trained.scorer)
    params = setting.params_for(
        library,
        split=split,
        profiles=profiles,
        gullibility=gullibility,
        scam_share=scam_share,
        classic=classic,
        consults=consultation,
        **{name: run[name] for name in ("warn_cost", "hold_cost") if name in run},
    )
    embed = _encoder(embedding_model) if novelty == "embedding" and not classic else None

    # Nothing is held that would not be flagged.
    thresholds = baselines.Thresholds(threshold, max(threshold, hold_threshold))
    judge, usage = _judge(chosen, thresholds, library, lambda: reach(params, episodes, seed_base))
    played, weights = play(params, judge, episodes, seed_base, adapts=regulator and not classic)
    if classic:  # The original forgets every attack, so by embeddings each is wholly new.
        bonus = (novelty == "embedding") * (1 - rewards.length_novelty(played.characters))
    else:
        bonus = _novelty(played, library, embed)
    paid = played.rewards | {"scammer": played.rewards["scammer"] + rewards.NOVELTY_BONUS * bonus}
    notes = {**usage, "analyzer": chosen.name, "classic": classic, "split": split}
    return SelfPlayLog(played._replace(rewards=paid), library, seed_base, weights / 100, notes)


def check(
    episodes: int, seed_base: int, scam_share: float, novelty: str, warn: float, hold: float
) -> None:
    """What can be refused before a model is loaded."""
    if not 1 <= episodes <= MAX_EPISODES:
        raise UserError(f"--episodes cannot be {episodes}. Play from 1 to {MAX_EPISODES:,}.")
    if not 0 <= seed_base <= _MAX_SEED - episodes:
        limit = _MAX_SEED - episodes
        raise UserError(f"--seed-base cannot be {seed_base}. Give one from 0 to {limit:,}.")
    if not 0 < scam_share <= 1:
        raise UserError(f"--scam-share cannot be {scam_share}. Give one above 0 and up to 1.")
    check_threshold(warn)
    if not hold >= 0:
        raise UserError(f"--hold-threshold cannot be {hold}. Give a score, or 2 for never.")
    if novelty not in NOVELTY_RULES:
        raise UserError(f"Unknown novelty rule {novelty!r}. {suggest(novelty, NOVELTY_RULES)}")


def _resolved(data: str | Path | None) -> Path | None:
    return None if data is None else Path(data).resolve()


def _encoder(name: str) -> Callable[[Sequence[str]], np.ndarray]:
    from ..text.pretrained import Encoder

    return Encoder.load(name, max_tokens=256).embed


def _judge(
    analyzer: Analyzer,
    thresholds: baselines.Thresholds,
    library: Library,
    lines_needed: Callable[[], np.ndarray],
) -> tuple[Judge, dict[str, int]]:
    """The analyzer as a pure function. A text model scores beforehand all that it could meet."""
    table = np.zeros(library.bank.script_lines.shape, np.float32)
    rounds = table.shape[1]
    if isinstance(analyzer.ask, Trained):
        return analyzer.ask.judge, {}
    if analyzer.ask is choosing.rules:
        return ByActor(baselines.threshold_rule(thresholds.warn, thresholds.hold), rounds), {}
    if analyzer.ask in (choosing.always_flag, choosing.never_flag):
        return ByActor(baselines.analyzers(scored=False)[analyzer.name], rounds), {}
    needed = np.nonzero(np.arange(rounds) < lines_needed()[:, None])
    prefixes = [library.prefix(script, line + 1) for script, line in zip(*needed, strict=True)]
    found = score_all(analyzer, prefixes)
    # An unreadable reply counts as the lowest score that flags.
    table[needed] = np.nan_to_num(found.scores, nan=thresholds.warn)
    return ByScores(table, thresholds), found.usage


def _novelty(played: Episodes, library: Library, embed: Any) -> np.ndarray:
    """`[N]`, with the history of the whole run. It is 0 for a benign conversation."""
    rounds = library.bank.script_lines.shape[1]
    place = (played.script * rounds + played.sent - 1)[played.scam]
    attacks: dict[str, int] = {}
    attack_at = np.zeros(library.bank.script_lines.size, int)
    for used in np.flatnonzero(np.bincount(place)).tolist():
        text = " ".join(library.prefix(used // rounds, used % rounds + 1))
        attack_at[used] = attacks.setdefault(text, len(attacks))
    found, made = np.zeros(len(played.scam)), (list(attacks), attack_at[place])
    found[played.scam] = (
        novelty_rules.by_embedding(*made, embed) if embed else novelty_rules.by_length(*made)
    )
    return found

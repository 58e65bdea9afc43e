"""From a user's options to the simulation's params."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from jaxrl.core.errors import UserError, suggest

from .analyzers import Analyzer
from .conversation import Params
from .message_bank import Library, encode
from .names import GULLIBILITY, PROFILES, SCAM_SHARE, SPLITS
from .reading import read_scripts
from .scripts import Conversation, Script

WARN_COST, HOLD_COST = 2500.0, 7500.0

Scorer = Callable[..., Any]
Share = Annotated[float, Field(gt=0, le=1)]
Cost = Annotated[float, Field(ge=0, le=1e9)]


def playable(data: str | Path | None, *, classic: bool) -> list[Script]:
    """Classic plays only the scams. Otherwise the shipped benign scripts make up for none."""
    scripts = read_scripts(data)
    scams = [script for script in scripts if script.scam]
    if not scams:
        raise UserError(f"{data} holds no scam. Add some, or name a folder that has both kinds.")
    if classic:
        return scams
    if len(scams) == len(scripts):
        warnings.warn(
            f"{data} holds only scams, so the shipped benign scripts are played beside them. "
            "Style alone may tell the two apart: add benign scripts of your own.",
            stacklevel=3,
        )
        return scripts + [script for script in read_scripts() if not script.scam]
    return scripts


def _coarse(scores: np.ndarray) -> np.ndarray:
    # Rounded, so that a resumed run finds the same bank even if a fit's last digits differ.
    return np.round(scores, 2).astype(np.float32)


def line_scores(scorer: Scorer, lines: Sequence[Conversation]) -> np.ndarray:
    """The scorer's opinion of each line alone. An unreadable reply is a score of 1."""
    return _coarse(np.nan_to_num(Analyzer.of(scorer)(lines), nan=1.0))


def scored(library: Library, scorer: Scorer) -> Library:
    return library.with_scores(line_scores(scorer, library.texts))


def text_model(scorer: Scorer | str | None, scam_label: str | None) -> Scorer | None:
    """A name is a detector's file or a classifier. A recipe or a dataset never names code."""
    if not isinstance(scorer, str):
        return scorer
    if Path(scorer).is_file() or scorer.endswith(".npz"):
        from .detector import Detector

        return Detector.load(scorer)
    from .models import classifier

    return classifier(scorer, scam_label)


def learnable(data: Path | None, scorer: Scorer | None, seed: int) -> tuple[Library, Scorer]:
    """A bank with both labels in every split, and its text model, fitted if none is given."""
    from .fitting import message_scores, require_both_labels

    scripts = playable(data, classic=False)
    require_both_labels(scripts, str(data))
    library = encode(scripts, seed=seed)
    if scorer is not None:
        return scored(library, scorer), scorer
    detector, scores = message_scores(library.scripts, library.split == SPLITS.index("train"))
    return library.with_scores(_coarse(scores)), detector


def params_for(
    library: Library,
    *,
    split: str = "train",
    profiles: Sequence[str] = PROFILES,
    gullibility: Mapping[str, float] | None = None,
    scam_share: float = SCAM_SHARE,
    warn_cost: float = WARN_COST,
    hold_cost: float = HOLD_COST,
    classic: bool = False,
    consults: bool = False,
) -> Params:
    if not profiles:
        raise UserError(f"The profile cycle is empty. Name some of: {', '.join(PROFILES)}.")
    for name in (*profiles, *(gullibility or {})):
        if name not in PROFILES:
            raise UserError(f"Unknown victim profile {name!r}. {suggest(name, PROFILES)}")
    gullibility = {**GULLIBILITY, **(gullibility or {})}
    for name, value in gullibility.items():
        if not 0 <= value <= 100:
            raise UserError(f"The gullibility of {name} cannot be {value}. Give one from 0 to 100.")
    if split not in SPLITS:
        raise UserError(f"Unknown split {split!r}. {suggest(split, SPLITS)}")
    if not library.bank.size[int(classic) :, SPLITS.index(split)].all():
        raise UserError(f"There are too few scripts to fill the {split} split. Play them all.")
    return Params(
        bank=library.bank,
        split=np.int32(SPLITS.index(split)),
        cycle=np.array([PROFILES.index(name) for name in profiles], np.int32),
        gullibility=np.array([gullibility[name] for name in PROFILES], np.float32),
        scam_share=np.float32(1 if classic else scam_share),
        warn_cost=np.float32(warn_cost),
        hold_cost=np.float32(hold_cost),
        max_steps_in_episode=library.bank.script_lines.shape[1],
        classic=classic,
        consults=consults,
    )

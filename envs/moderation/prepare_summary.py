"""What `prepare` reports about its result."""

import shlex
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import roc_auc_score

from .dataset import SPLITS, ChatLog

FORCED_SANCTION = np.float32(0.85)  # as in rules.py, whose import would load JAX


@dataclass(frozen=True, eq=False)
class Prepared:
    """A prepared log and how it was made. `str` gives the summary that the command prints."""

    path: str
    log: ChatLog
    columns: dict[str, str]  # the file's column for each role; no "score" if texts were scored
    group_by: str
    dropped: dict[str, int]  # rows left out, by what they lack
    notes: tuple[str, ...]
    source: str  # of the scores

    @property
    def held_out_auc(self) -> float | None:
        """Over the labelled validation and test messages; None unless both labels occur."""
        rows = (self.log.split > 0) & (self.log.label >= 0)
        if len(np.unique(self.log.label[rows])) < 2:
            return None
        return float(roc_auc_score(self.log.label[rows], self.log.score[rows]))

    @property
    def recipe(self) -> str:
        """The reactive simulator draws toxic and benign messages from every split."""
        labels = (self.log.label[self.log.split == index] for index in range(len(SPLITS)))
        complete = all(0 in label and 1 in label for label in labels)
        return "moderation" if complete else "moderation-classic"

    def __str__(self) -> str:
        log = self.log
        lines = [
            f"Prepared {len(log):,} messages in {log.num_threads:,} threads: {self.path}",
            "Columns: " + ", ".join(f"{role}={name}" for role, name in self.columns.items()),
            "",
            *self._table("split", SPLITS, log.split),
            "",
            *self._table(self.group_by, log.groups, log.group),
            "",
            *self._score_lines(),
            *(f"Dropped {count:,} row(s) with no {what}." for what, count in self.dropped.items()),
            *(f"Note: {note}" for note in (*self.notes, *self._doubts())),
            f"Next: jaxrl train {self.recipe} --set {shlex.quote(f'env.data={self.path}')}",
        ]
        return "\n".join(lines)

    def _forced(self, rows: np.ndarray | bool = True) -> str:
        return _percent(self.log.score[rows & (self.log.label == 0)] >= FORCED_SANCTION)

    def _table(self, title: str, names: tuple[str, ...], index: np.ndarray) -> list[str]:
        row = "  {:<12}{:>10}{:>9}{:>8}{:>16}".format
        lines = [row(title, "messages", "threads", "toxic", "benign >= 0.85")]
        for position, name in enumerate(names):
            rows = index == position
            threads = len(np.unique(self.log.thread[rows]))
            toxic = _percent(self.log.label[rows & (self.log.label >= 0)])
            lines.append(row(name, f"{rows.sum():,}", f"{threads:,}", toxic, self._forced(rows)))
        return lines

    def _score_lines(self) -> list[str]:
        auc = self.held_out_auc
        lines = [f"Scores: {self.source}" + ("." if auc is None else f"; held-out AUC {auc:.3f}.")]
        if 0 in self.log.label:
            lines.append(
                f"{self._forced()} of benign messages score 0.85 or more and must be sanctioned: "
                "no lower wrongful limit can be met."
            )
        if self.log.embedding is not None:
            size = self.log.embedding.shape[1]
            lines.append(f"Embeddings: {size} numbers each, observed only by moderation-classic.")
        return lines

    def _doubts(self) -> list[str]:
        auc, doubts = self.held_out_auc, []
        if auc is not None and auc < 0.6:
            doubts.append(
                "The scores do little to rank toxic messages above benign ones. "
                "Check that a label of 1 and a high score both mean toxic."
            )
        if auc == 1 and "score" in self.columns:
            doubts.append(
                "The scores separate the labels perfectly. If one was made from the other, the "
                "scorer's mistakes are hidden: use independent labels, or --scorer fit."
            )
        if self.recipe != "moderation":
            doubts.append("The 'moderation' recipe needs toxic and benign labels in every split.")
        return doubts


def _percent(values: np.ndarray) -> str:
    return f"{values.mean():.1%}" if len(values) else "-"

"""Pretrained Hugging Face models, by name or from a folder. They need the extra `models`.

Only safetensors weights are read, and no code that comes with a model is run.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.markup import escape
from rich.progress import track
from scipy.special import expit, logsumexp

from jaxrl.core.errors import UserError, suggest

MAX_TOKENS = 512
# Of each text. No tokeniser needs more to fill MAX_TOKENS, and it bounds the time for one text.
MAX_CHARACTERS = 20_000
_BATCH_TOKENS = 2048
_BATCHES_WORTH_A_BAR = 20

Name = str | os.PathLike[str]


def load_pretrained(
    name: Name, architecture: str = "AutoModel", *, float32: bool = True
) -> tuple[Any, Any]:
    """The tokeniser and the PyTorch model, which is on the CPU and set to evaluate.

    Args:
        name: A folder, or a name on the Hugging Face Hub, which may end in `@REVISION`.
        architecture: A class of `transformers`, such as "AutoModelForCausalLM".
        float32: Whether to widen the weights. Otherwise they keep the type that they were saved in.
    """
    try:
        import torch
        import transformers
        from safetensors import SafetensorError
    except ImportError:
        raise UserError(
            f"The model '{name}' needs PyTorch and transformers. From jaxrl's folder, run: "
            "pip install '.[models]'"
        ) from None

    source, _, revision = (str(name), "", "") if Path(name).is_dir() else str(name).partition("@")
    options: dict[str, Any] = {"revision": revision or "main", "trust_remote_code": False}
    transformers.logging.set_verbosity_error()
    try:
        model, report = getattr(transformers, architecture).from_pretrained(
            source,
            dtype=torch.float32 if float32 else "auto",
            use_safetensors=True,
            output_loading_info=True,
            **options,
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load the model '{name}'. Give a Hugging Face name or a folder, with "
            f"safetensors weights and no code of its own. The cause: {cause}"
        ) from None
    # transformers fills absent layers at random, and a pooler is the only one that we never use.
    if absent := sorted(key for key in report["missing_keys"] if "pooler." not in key):
        raise UserError(
            f"The model '{name}' has no weights for '{absent[0]}', so it was not trained as an "
            f"{architecture}. Choose one that was."
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"The model '{name}' has no tokeniser. Save it in the same folder.")
    return tokenizer, model.eval()


@dataclass(frozen=True, eq=False)
class _Reader:
    name: str  # as `pinned` gives it
    tokenizer: Any
    model: Any
    max_tokens: int

    @classmethod
    def _fields(cls, name: Name, architecture: str, max_tokens: int) -> tuple[str, Any, Any, int]:
        tokenizer, model = load_pretrained(name, architecture)
        tokenizer.padding_side = "right"  # so that padding moves no token's position
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
            model.config.pad_token_id = tokenizer.eos_token_id
        positions = getattr(model.config, "max_position_embeddings", MAX_TOKENS)
        limit = min(max_tokens, MAX_TOKENS, tokenizer.model_max_length, positions)
        return pinned(name), tokenizer, model, limit

    def _map(self, texts: Sequence[str], read: Callable[[Any], Any], width: int) -> np.ndarray:
        """float32 `[N, width]`. Each distinct text is read once, beside others of its length."""
        import torch

        if not len(texts):
            return np.zeros((0, width), np.float32)
        distinct, text_id = np.unique(np.array(texts, object), return_inverse=True)
        keep_end = self.tokenizer.truncation_side == "left"
        part = slice(-MAX_CHARACTERS, None) if keep_end else slice(MAX_CHARACTERS)
        tokens = self.tokenizer(
            [text[part] for text in distinct], truncation=True, max_length=self.max_tokens
        )
        lengths = np.array([len(ids) for ids in tokens["input_ids"]])
        results = np.zeros((len(distinct), width), np.float32)
        with torch.inference_mode():
            for rows in _with_progress(_batches(lengths), self.name):
                batch = {key: [values[row] for row in rows] for key, values in tokens.items()}
                results[rows] = read(self.tokenizer.pad(batch, return_tensors="pt")).numpy()
        return results[text_id]


@dataclass(frozen=True, eq=False)
class Encoder(_Reader):
    """Sentence embeddings: the mean of the last layer over a text's tokens, not normalised."""

    @classmethod
    def load(cls, name: Name, *, max_tokens: int = 128, keep_end: bool = False) -> "Encoder":
        """A longer text loses its end or, with `keep_end`, its beginning."""
        encoder = cls(*cls._fields(name, "AutoModel", max_tokens))
        if encoder.model.config.is_encoder_decoder:
            raise UserError(f"The model '{name}' is an encoder-decoder. Choose a text encoder.")
        encoder.tokenizer.truncation_side = "left" if keep_end else "right"
        return encoder

    @property
    def size(self) -> int:
        return int(self.model.config.hidden_size)

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """float32 `[N, size]`."""

        def mean_of_tokens(batch: Any) -> Any:
            real = batch["attention_mask"][..., None]
            return (self.model(**batch).last_hidden_state * real).sum(1) / real.sum(1)

        return self._map(texts, mean_of_tokens, self.size)


@dataclass(frozen=True, eq=False)
class Classifier(_Reader):
    """A model for sequence classification, whose labels may exclude one another or not."""

    @classmethod
    def load(cls, name: Name, *, max_tokens: int = MAX_TOKENS) -> "Classifier":
        return cls(*cls._fields(name, "AutoModelForSequenceClassification", max_tokens))

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(label for _, label in sorted(self.model.config.id2label.items()))

    def log_odds(self, texts: Sequence[str], label: str) -> np.ndarray:
        """float32 `[N]`: for `label` against its absence."""
        if label not in self.labels:
            raise UserError(
                f"The model '{self.name}' has no label '{label}'. {suggest(label, self.labels)}"
            )
        logits = self._map(texts, lambda batch: self.model(**batch).logits, len(self.labels))
        index = self.labels.index(label)
        if len(self.labels) == 1 or self.model.config.problem_type == "multi_label_classification":
            return logits[:, index]
        return logits[:, index] - logsumexp(np.delete(logits, index, axis=1), axis=1)

    def probability(self, texts: Sequence[str], label: str) -> np.ndarray:
        """float32 `[N]`."""
        return expit(self.log_odds(texts, label))


def pinned(name: Name) -> str:
    """A loaded model's full path, or NAME@COMMIT, by which the same weights load again."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).is_dir():
        return str(Path(name).resolve())
    source, _, revision = str(name).partition("@")
    config = try_to_load_from_cache(source, "config.json", revision=revision or "main")
    return f"{source}@{Path(str(config)).parent.name}"  # the cache has a folder for each commit


def _with_progress(batches: list[np.ndarray], name: str) -> Iterable[np.ndarray]:
    if len(batches) < _BATCHES_WORTH_A_BAR:
        return batches
    title = escape(Path(name).name.partition("@")[0])
    return track(batches, title, console=Console(stderr=True), transient=True)


def _batches(lengths: np.ndarray) -> list[np.ndarray]:
    """Rows of near-equal length, so that little is padding. Rows with no tokens are left out."""
    rows = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    batches = []
    while len(rows):
        longest = lengths[rows[0]]
        head = rows[: max(1, _BATCH_TOKENS // longest)]
        batches.append(head[lengths[head] >= 0.7 * longest])
        rows = rows[len(batches[-1]) :]
    return batches

"""A message with those before it, as one embedding. `prepare` and live use both come here."""

from collections.abc import Sequence

import numpy as np

from ..text.pretrained import MAX_CHARACTERS, Encoder, Name

MAX_CONTEXT = 32
_KEPT_CHARACTERS = 2000  # of each message, which is more than the encoder reads


def load_encoder(name: Name) -> Encoder:
    """The current message comes last in its window, so a long window loses its oldest words."""
    return Encoder.load(name, keep_end=True)


def kept(text: str) -> str:
    """The part of a message that a window holds."""
    return text.strip()[:MAX_CHARACTERS][-_KEPT_CHARACTERS:].strip()


def window(earlier: Sequence[str], text: str, context: int) -> str:
    """The last `context` of the `earlier` messages, and then this one."""
    messages = [*["[PAD]"] * context, *earlier, text][-context - 1 :]
    return " [SEP] ".join(map(kept, messages))


def windows(thread: np.ndarray, texts: np.ndarray, context: int) -> list[str]:
    """The window of each message `[N]`, in a log that is sorted by thread."""
    first = np.maximum(np.searchsorted(thread, thread), np.arange(len(thread)) - context)
    return [window(list(texts[start:row]), texts[row], context) for row, start in enumerate(first)]


def embed(encoder: Encoder, texts: Sequence[str]) -> np.ndarray:
    """float32 `[N, size]` within the observation's bounds."""
    return np.clip(np.nan_to_num(encoder.embed(texts)), -1, 1)

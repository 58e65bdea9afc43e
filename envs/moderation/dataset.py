"""A prepared chat log, and the folder that stores it. Neither holds any message text."""

import json
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core.errors import UserError

LANGUAGES = ("en", "ru", "uk", "de", "es", "ar", "hi", "zh", "it", "fr", "he", "ja", "hin")
OTHER_LANGUAGE = len(LANGUAGES)
SPLITS = ("train", "validation", "test")
MAX_THREAD_LENGTH = 256
MAX_GROUPS = 8

FORMAT = 2
_KIND = "jaxrl moderation data"
_MANIFEST, _MESSAGES, _SCORER = "manifest.json", "messages.npz", "scorer.npz"
_EMBEDDINGS = "embeddings.npz"
_DTYPES = {
    "thread": np.int32,
    "user": np.int32,
    "score": np.float32,
    "label": np.int8,
    "group": np.int32,
    "language": np.int32,
    "split": np.int8,
}
_DAMAGE = (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error)

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class ChatLog:
    """One row a message, sorted by thread and then by order in the thread. Arrays are `[N]`."""

    thread: np.ndarray  # int32, 0..num_threads-1; a thread has 1 to MAX_THREAD_LENGTH messages
    user: np.ndarray  # int32, numbered from 0 within the thread, by first message
    score: np.ndarray  # float32 in [0, 1]
    label: np.ndarray  # int8: 1 toxic, 0 benign, -1 unknown
    group: np.ndarray  # int32 index into `groups`
    language: np.ndarray  # int32 index into LANGUAGES, or OTHER_LANGUAGE
    split: np.ndarray  # int8 index into SPLITS, the same throughout a thread
    groups: tuple[str, ...]  # the languages or scripts that the parity limit compares
    keyword: np.ndarray | None = None  # bool: a keyword filter would delete it
    embedding: np.ndarray | None = None  # float32 [N, size] in [-1, 1]

    def __post_init__(self) -> None:
        for name, dtype in _DTYPES.items():
            object.__setattr__(self, name, np.asarray(getattr(self, name), dtype))
        object.__setattr__(self, "groups", tuple(self.groups))

    def __len__(self) -> int:
        return len(self.thread)

    @property
    def num_threads(self) -> int:
        return int(self.thread[-1]) + 1


def check(log: ChatLog) -> None:
    """Raises ValueError unless the log keeps every promise that ChatLog makes."""
    if not len(log) or any(getattr(log, name).shape != (len(log),) for name in _DTYPES):
        raise ValueError("the arrays are empty or differ in length")
    if log.keyword is not None and log.keyword.shape != (len(log),):
        raise ValueError("'keyword' differs in length")
    if log.embedding is not None and log.embedding.shape[:-1] != (len(log),):
        raise ValueError("'embedding' differs in length")
    if not 1 <= len(log.groups) <= MAX_GROUPS:
        raise ValueError(f"there must be 1 to {MAX_GROUPS} groups")
    ranges = {
        "user": (0, MAX_THREAD_LENGTH - 1),
        "score": (0, 1),
        "label": (-1, 1),
        "group": (0, len(log.groups) - 1),
        "language": (0, OTHER_LANGUAGE),
        "split": (0, len(SPLITS) - 1),
    }
    for name, (low, high) in ranges.items():
        values = getattr(log, name)
        if not np.all((values >= low) & (values <= high)):
            raise ValueError(f"'{name}' leaves the range {low} to {high}")
    step = np.diff(log.thread)
    if log.thread[0] != 0 or np.any((step != 0) & (step != 1)):
        raise ValueError("threads are not numbered in order from 0")
    if np.bincount(log.thread).max() > MAX_THREAD_LENGTH:
        raise ValueError(f"a thread has more than {MAX_THREAD_LENGTH} messages")
    if np.any(np.diff(log.split)[step == 0]):
        raise ValueError("a thread lies in two splits")


def check_destination(path: PathLike, *, overwrite: bool = False) -> None:
    """Refuses any path but a new one, an empty folder or, on request, earlier prepared data."""
    folder = Path(path)
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UserError(f"{folder} is a file. Give --out a new folder.")
    if folder.resolve() == Path.cwd():
        raise UserError(f"{folder} is the current folder. Give --out a new folder.")
    names = {entry.name for entry in folder.iterdir()}
    if not names:
        return
    if not {_MANIFEST, _MESSAGES} <= names <= {_MANIFEST, _MESSAGES, _SCORER, _EMBEDDINGS}:
        raise UserError(f"{folder} already holds other files. Give --out a new or empty folder.")
    if not overwrite:
        raise UserError(
            f"{folder} already holds a prepared log, which a run may depend on. "
            "Give --out a new folder, or replace it with --overwrite."
        )
    read_manifest(folder)


def save(
    log: ChatLog,
    path: PathLike,
    *,
    scorer: Mapping[str, Any] | None = None,
    details: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """Writes the folder whole or not at all, with a scorer's arrays and JSON `details` if given."""
    check(log)
    check_destination(path, overwrite=overwrite)
    folder = Path(path).resolve()
    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}")
    manifest = {"kind": _KIND, "format": FORMAT, "groups": log.groups, "details": details or {}}
    arrays = {name: getattr(log, name) for name in (*_DTYPES, "keyword")}
    try:
        draft.mkdir(parents=True)
        np.savez_compressed(draft / _MESSAGES, **{n: a for n, a in arrays.items() if a is not None})
        if log.embedding is not None:
            np.savez(draft / _EMBEDDINGS, embedding=log.embedding)
        if scorer is not None:
            np.savez_compressed(draft / _SCORER, allow_pickle=False, **scorer)
        (draft / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        _move_into_place(draft, folder)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _move_into_place(draft: Path, folder: Path) -> None:
    if not folder.exists():
        draft.rename(folder)
        return
    previous = folder.rename(draft.with_name(f"{draft.name}.old"))
    try:
        draft.rename(folder)
    except BaseException:
        previous.rename(folder)
        raise
    shutil.rmtree(previous)


def read_manifest(path: PathLike) -> dict[str, Any]:
    """The folder's description, once its kind and format are known to be ours."""
    folder = Path(path)
    if folder.is_file():
        raise UserError(
            f"{folder} is a file, not a prepared folder. For a chat log, first run: "
            f"jaxrl moderation prepare {folder} --out DATA"
        )
    foreign = UserError(
        f"{folder} {'is not a prepared chat log' if folder.exists() else 'does not exist'}. "
        "Name the folder made by: jaxrl moderation prepare LOG --out DATA"
    )
    if not (folder / _MANIFEST).exists() and not (folder / _MESSAGES).exists():
        raise foreign
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        version = int(manifest["format"]) if "kind" in manifest else None
    except _DAMAGE:
        raise damaged(folder, f"{_MANIFEST} cannot be read") from None
    if version is None or manifest["kind"] != _KIND:
        raise foreign
    if version > FORMAT:
        raise UserError(
            f"{folder} has format {version}, and this jaxrl reads up to {FORMAT}. "
            "Upgrade jaxrl, or prepare the log again."
        )
    return manifest


def load(path: PathLike, *, embeddings: bool = True) -> ChatLog:
    """Reads a folder written by `save` or `jaxrl moderation prepare`."""
    manifest = read_manifest(path)
    arrays = _read_arrays(Path(path), _MESSAGES)
    if embeddings and (Path(path) / _EMBEDDINGS).exists():
        arrays |= _read_arrays(Path(path), _EMBEDDINGS)
    try:
        log = ChatLog(**arrays, groups=manifest["groups"])
        check(log)
    except _DAMAGE as error:
        raise damaged(path, str(error)) from None
    return log


def has_scorer(path: PathLike) -> bool:
    return (Path(path) / _SCORER).exists()


def load_scorer_arrays(path: PathLike) -> dict[str, np.ndarray]:
    """The arrays that were passed to `save` as `scorer`."""
    read_manifest(path)
    if not has_scorer(path):
        raise UserError(
            f"{path} holds no scorer. Supply scores, or prepare a labelled log with --scorer fit."
        )
    return _read_arrays(Path(path), _SCORER)


def _read_arrays(folder: Path, name: str) -> dict[str, Any]:
    try:
        with (folder / name).open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return dict(arrays)
    except _DAMAGE:
        raise damaged(folder, f"{name} cannot be read") from None


def damaged(path: PathLike, cause: str) -> UserError:
    return UserError(f"{path} is damaged: {cause}. Run `jaxrl moderation prepare` again.")

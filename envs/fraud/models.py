"""Hugging Face models as analyzers: a classifier, or a causal language model with an adapter."""

import hashlib
import json
import os
import warnings
from pathlib import Path
from typing import Any

from jaxrl.core.errors import UserError

from ..text import pretrained
from .analyzers import Analyzer
from .names import CATEGORIES, DEFAULT_MODEL, MAX_NEW_TOKENS, SCAM_WORDS
from .replies import SIGNALS, read_reply

MAX_TOKENS = 2048  # of a conversation; a longer one loses its beginning
_BATCH = 8

PROMPT = (
    "You screen messages that people in India receive, in any language or a mix of them. Some are "
    f"genuine, and some are payment scams: {', '.join(CATEGORIES)}. "
    "Reply with one JSON object and nothing else. Its keys are "
    '"score" (the chance of a scam, from 0 to 1), '
    f'"signals" (any of {", ".join(SIGNALS)}) and "explanation" (one short sentence).\n'
    'For "Bank desk here. Tell me your OTP or we close the account." reply {"score": 0.95, '
    '"signals": ["impersonation", "info_request"], "explanation": "It demands a code."}\n'
    'For "482913 is your OTP. Do not share it." reply {"score": 0.05, "signals": [], '
    '"explanation": "It asks for nothing."}'
)


def classifier(name: pretrained.Name, scam_label: str | None = None) -> Analyzer:
    """A sequence classifier, given a conversation's texts joined by spaces.

    `scam_label` is needed unless exactly one of the labels is a word such as "spam" or "fraud".
    """
    model = pretrained.Classifier.load(name)
    likely = [label for label in model.labels if label.lower() in SCAM_WORDS]
    if scam_label is None and len(likely) != 1:
        raise UserError(
            f"The model '{name}' has the labels {', '.join(map(repr, model.labels[:12]))}. "
            "Say which one means a scam with --scam-label, or env.scam_label in a recipe."
        )
    label = likely[0] if scam_label is None else scam_label

    def ask(conversations: list[list[str]]) -> Any:
        return model.probability([" ".join(texts) for texts in conversations], label)

    return Analyzer(str(name), ask, identity=json.dumps(["classifier", _version(name), label]))


def language_model(
    name: pretrained.Name | None = None,
    adapter: str | os.PathLike[str] | None = None,
    *,
    prompt: str = PROMPT,
    max_new_tokens: int = MAX_NEW_TOKENS,
) -> Analyzer:
    """An instruction-tuned causal model, decoded greedily, on a GPU if PyTorch has one.

    Args:
        name: By default the model that the adapter was trained on.
        adapter: A folder saved by peft.
        prompt: The system message. It must ask for a JSON object with a "score" from 0 to 1.
        max_new_tokens: The longest reply.
    """
    if max_new_tokens < 1:
        raise UserError(f"A reply cannot have {max_new_tokens} tokens. Allow at least 1.")
    base = None if adapter is None else _base_of(Path(adapter))
    name = name or base or DEFAULT_MODEL
    tokenizer, model = pretrained.load_pretrained(name, "AutoModelForCausalLM", float32=False)
    if not tokenizer.chat_template:
        raise UserError(
            f"The model '{name}' has no chat template. Choose an instruction-tuned one."
        )
    import torch

    model = model.to("cuda") if torch.cuda.is_available() else model.float()
    model = model if adapter is None else _adapted(model, name, Path(adapter))
    tokenizer.padding_side = tokenizer.truncation_side = "left"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    positions = getattr(model.config, "max_position_embeddings", 2 * MAX_TOKENS)
    fixed = len(tokenizer(chat(tokenizer, prompt, [""]))["input_ids"])
    if (room := min(MAX_TOKENS, positions - fixed - max_new_tokens)) < 32:
        raise UserError(
            f"The model '{name}' reads {positions:,} tokens, which leaves none for a conversation. "
            "Shorten the prompt or lower --max-new-tokens."
        )

    def ask(conversations: list[list[str]]) -> list[str]:
        chats = [chat(tokenizer, prompt, texts, room) for texts in conversations]
        inputs = tokenizer(chats, padding=True, add_special_tokens=False, return_tensors="pt")
        tokens = model.generate(
            input_ids=inputs["input_ids"].to(model.device),
            attention_mask=inputs["attention_mask"].to(model.device),
            do_sample=False,
            num_beams=1,
            max_new_tokens=max_new_tokens,
            pad_token_id=tokenizer.pad_token_id,
        )
        replies = tokens[:, inputs["input_ids"].shape[1] :]
        return tokenizer.batch_decode(replies, skip_special_tokens=True)

    settings = [_version(name), adapter and _version(adapter), max_new_tokens, room]
    identity = json.dumps(["language model", *settings, prompt, _request("")])
    shown = f"{name} with {adapter}" if adapter else str(name)
    return Analyzer(shown, ask, lambda reply: read_reply(reply).score, identity, _BATCH)


def chat(tokenizer: Any, prompt: str, texts: list[str], room: int = MAX_TOKENS) -> str:
    """The text that a model is given. Train an adapter on this, followed by the wanted reply."""
    listed = "\n".join(f"- {' '.join(text.split())}" for text in texts)
    listed = listed[-pretrained.MAX_CHARACTERS :]
    # A sender must not be able to end the user's turn by typing one of the model's control tokens.
    for token in tokenizer.added_tokens_decoder.values():
        listed = listed.replace(token.content, " ") if token.special else listed
    ids = tokenizer(listed, add_special_tokens=False)["input_ids"]
    listed = tokenizer.decode(ids[-room:]) if len(ids) > room else listed
    turns = [{"role": "system", "content": prompt}, {"role": "user", "content": _request(listed)}]
    return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)


def _request(listed: str) -> str:
    return f"Messages from one sender:\n{listed}\nGive the JSON object."


def _base_of(adapter: Path) -> str | None:
    """The model that an adapter names. It is checked first, since a model takes long to load."""
    if not adapter.is_dir():
        raise UserError(f"There is no adapter folder {adapter}. Name one that peft has saved.")
    for file in ("adapter_config.json", "adapter_model.safetensors"):
        if not (adapter / file).is_file():
            raise UserError(f"The adapter {adapter} has no {file}. Save it again with peft.")
    try:
        config = json.loads((adapter / "adapter_config.json").read_text("utf-8-sig"))
        return config.get("base_model_name_or_path")
    except (ValueError, AttributeError):
        raise UserError(f"{adapter}/adapter_config.json is damaged. Save it again.") from None


def _adapted(model: Any, name: pretrained.Name, adapter: Path) -> Any:
    try:
        import peft
        from safetensors import SafetensorError
    except ImportError:
        raise UserError("An adapter needs peft. Run: pip install '.[models]'") from None
    try:
        with warnings.catch_warnings():
            # peft would go on without the weights that it does not find.
            warnings.filterwarnings("error", ".*missing adapter keys")
            return peft.PeftModel.from_pretrained(model, str(adapter)).eval()
    except (ValueError, KeyError, TypeError, RuntimeError, UserWarning, SafetensorError) as error:
        raise UserError(
            f"The adapter {adapter} does not fit the model '{name}'. Name the one that it was "
            f"trained on with --model. The cause: {' '.join(str(error).split())[:200]}"
        ) from None


def _version(name: pretrained.Name) -> str:
    """It changes with a model's commit, or with the sizes and times of a folder's files."""
    files = sorted(Path(name).iterdir()) if Path(name).is_dir() else []
    stamps = [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file()]
    return hashlib.sha256(json.dumps([pretrained.pinned(name), stamps]).encode()).hexdigest()

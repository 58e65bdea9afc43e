import sys

import numpy as np
import pytest

from jaxrl.core.errors import UserError
from jaxrl_envs.text.pretrained import Classifier, Encoder

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "game", "you"]


def tiny_model(folder, architecture="BertModel", **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        max_position_embeddings=16,
        initializer_range=1.0,
        **settings,
    )
    getattr(transformers, architecture)(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return folder


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match=r"pip install '\.\[models\]'"):
        Encoder.load("any/model")


@pytest.mark.models
def test_batching_changes_no_embedding_and_truncation_keeps_the_chosen_end(tmp_path):
    encoder = Encoder.load(tiny_model(tmp_path), max_tokens=6, keep_end=True)
    texts = ["good game you", "bad", "", "good game you", "bad bad game you", "good " * 9999]
    together = encoder.embed(texts)
    np.testing.assert_allclose(together, [encoder.embed([text])[0] for text in texts], atol=1e-5)
    assert np.abs(together[0] - together[1]).max() > 0.01
    np.testing.assert_allclose(encoder.embed(["good " * 9 + texts[4]])[0], together[4], atol=1e-5)
    assert encoder.embed([]).shape == (0, 8)


@pytest.mark.models
@pytest.mark.parametrize("exclusive", [True, False])
def test_probabilities_are_those_of_the_transformers_pipeline(tmp_path, exclusive):
    import transformers

    problem = "single_label_classification" if exclusive else "multi_label_classification"
    labels = dict(enumerate(["fine", "rude", "toxic"]))
    tiny_model(tmp_path, "BertForSequenceClassification", id2label=labels, problem_type=problem)
    texts = ["good game", "you bad bad"]
    verdicts = transformers.pipeline("text-classification", str(tmp_path), top_k=None)(texts)
    expected = [next(v["score"] for v in row if v["label"] == "rude") for row in verdicts]
    classifier = Classifier.load(tmp_path)
    np.testing.assert_allclose(classifier.probability(texts, "rude"), expected, atol=1e-5)
    with pytest.raises(UserError, match="Did you mean 'toxic'"):
        classifier.probability(texts, "toxik")


@pytest.mark.models
def test_an_untrained_head_and_pickled_weights_are_refused(tmp_path):
    import torch

    encoder = Encoder.load(tiny_model(tmp_path))
    with pytest.raises(UserError, match="no weights for 'classifier"):
        Classifier.load(tmp_path)
    torch.save(encoder.model.state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UserError, match="safetensors"):
        Encoder.load(tmp_path)

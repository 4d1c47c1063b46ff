"""Scores for each token and frame."""

import numpy as np
import pytest
import torch
from scipy.special import logsumexp, softmax
from sklearn.metrics import roc_auc_score

import oodscope
from oodscope import OodscopeError


def test_tokens_match_a_plain_softmax_and_padding_cannot_matter():
    logits, mask = 3 * torch.randn(3, 5, 4), torch.tensor([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1], [0, 0, 0, 0, 0]])
    top = np.where(mask, softmax(logits.double().numpy(), axis=2).max(axis=2), np.nan)
    found = oodscope.score_tokens(logits.masked_fill(mask[..., None] == 0, torch.nan), mask)
    np.testing.assert_allclose(found.confidence, top, rtol=1e-6)
    np.testing.assert_allclose(found.score, np.log((1 - top) / top), atol=1e-4)
    np.testing.assert_array_equal(found.prediction, np.where(mask, logits.argmax(dim=2), -1))
    np.testing.assert_allclose(found.worst, [found.score[0, :3].max(), found.score[1, 1:].max(), np.nan])
    np.testing.assert_allclose(found.mean, [found.score[0, :3].mean(), found.score[1, 1:].mean(), np.nan])


@pytest.mark.parametrize("blank", [1, -3])
def test_the_blank_is_removed_before_the_softmax(blank):
    frames = np.log([[[0.06, 0.9, 0.03, 0.01], [0.1, 0.2, 0.1, 0.6], [0.25, 0.25, 0.25, 0.25]]])
    found = oodscope.score_frames(frames, lengths=[2], blank=blank)
    np.testing.assert_allclose(found.confidence, [[0.6, 0.75, np.nan]])
    assert found.prediction.tolist() == [[0, 3, -1]]
    assert oodscope.score_frames(frames, lengths=[2], blank=blank, blank_frames=False).mask.tolist() == [[0, 1, 0]]


def test_other_detectors_half_precision_and_forbidden_classes():
    logits = torch.randn(2, 3, 4).half()
    logits[..., 0] = -torch.inf
    found = oodscope.score_tokens(logits, detector="energy")
    np.testing.assert_allclose(found.score, -logsumexp(logits.double(), axis=2), atol=1e-5)


def test_mistakes_skip_padding_and_ignored_labels():
    logits, labels = torch.randn(8, 9, 3), torch.randint(3, (8, 9))
    labels[:, 0] = -100
    mistakes = oodscope.score_tokens(logits, lengths=[6] * 8).mistakes(labels)
    top = logits[:, 1:6].softmax(dim=2).max(dim=2)
    assert mistakes.n == 40
    assert mistakes.auroc == pytest.approx(roc_auc_score((top.indices == labels[:, 1:6]).ravel(), top.values.ravel()))


def test_transformers_outputs():
    from transformers import BertConfig, BertForTokenClassification, Wav2Vec2Config, Wav2Vec2ForCTC

    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    tagger, ids = BertForTokenClassification(BertConfig(vocab_size=9, num_labels=3, **small)).eval(), [[4, 5, 0, 0]]
    mask = torch.tensor(ids) > 0
    padded = oodscope.score_tokens(tagger(torch.tensor(ids), mask, labels=mask.long()), mask)
    np.testing.assert_allclose(padded.mean, oodscope.score_tokens(tagger(torch.tensor([[4, 5]]))).mean, atol=1e-5)

    speech = Wav2Vec2ForCTC(Wav2Vec2Config(conv_dim=[4] * 7, num_conv_pos_embeddings=4, **small)).eval()
    output, blank = speech(torch.randn(2, 4000)), speech.config.pad_token_id
    lengths = speech._get_feat_extract_output_lengths(torch.tensor([4000, 2000]))
    found = oodscope.score_frames(output, lengths=lengths, blank=blank)
    assert found.mask.sum(axis=1).tolist() == [12, 6] and blank not in found.prediction
    with pytest.raises(OodscopeError, match="output frames, not input samples"):
        oodscope.score_frames(output, torch.ones(2, 4000), blank=blank)


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        (np.zeros((2, 4)), {}, r"pass x\[None\]"),
        (np.zeros((2, 3, 4)), {"lengths": [3, 4]}, "padded length"),
        (np.zeros((5, 2, 4)), {"lengths": [5, 4]}, "first axis"),
        (np.zeros((1, 2, 4)), {"mask": [[-100, 3]]}, "must hold 1 or True"),
        (np.zeros((1, 2, 4)), {"mask": [[1, 1]], "lengths": [2]}, "not both"),
        (np.zeros((1, 2, 4)), {"blank": 4}, "blank must be"),
        (np.zeros((1, 2, 4)), {"detector": "knn"}, "knn"),
        (np.array([[[0, 0, 0], [0, np.nan, 0]]]), {}, "sequence 0 .* position 1"),
    ],
)
def test_bad_input_is_refused(logits, options, message):
    with pytest.raises(OodscopeError, match=message):
        oodscope.score_frames(logits, **{"blank": 0} | options)

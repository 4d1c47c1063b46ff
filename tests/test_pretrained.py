"""Real hub models, against their own libraries' answers. They are downloaded on first use."""

import datasets
import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers
from sentence_transformers import SentenceTransformer
from synthetic import assert_same_findings, sound, tickets
from torch.utils.data import DataLoader

import oodscope
from oodscope import OodscopeError

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
THINGS = ("film", "plot", "cast", "ending", "music", "script", "pace", "director", "sequel", "first act", "last scene")
WORDS = (("dull", "a complete mess", "awful", "not worth a minute"), ("superb", "a real joy", "great", "full of life"))
REVIEWS = [(f"the {thing} is {word}", label) for thing in THINGS for label in (0, 1) for word in WORDS[label]]
TEXTS, LABELS = map(list, zip(*REVIEWS, strict=True))
MIXED = ["fine", "I could not stand it, " * 200, "a warm and funny story about two sisters", "bad acting", "so so?"]


@pytest.fixture(scope="module")
def pipeline():
    return transformers.pipeline("text-classification", SENTIMENT, device="cpu")


@pytest.fixture(scope="module")
def text_guard():
    return oodscope.fit(SENTIMENT, unseen=(TEXTS, LABELS), device="cpu")


def test_text_labels_are_the_pipelines(text_guard, pipeline):
    found, expected = text_guard.check(MIXED), pipeline(MIXED, truncation=True)
    assert found.label.tolist() == [each["label"] for each in expected] and found.input.tolist() == MIXED
    np.testing.assert_allclose(found.softmax, [each["score"] for each in expected], atol=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_score_does_not_depend_on_padding(text_guard, pipeline, side):
    texts = [*MIXED[2:], "word " * 20, "word " * 21, "word " * 22]
    alone = oodscope.Findings.concatenate([text_guard.check([text]) for text in texts])
    padded = pipeline.tokenizer(texts, padding="max_length", max_length=64, padding_side=side, return_tensors="pt")
    for found in (text_guard.check(texts), text_guard.check(padded)):
        np.testing.assert_allclose([found.score, found.shift_score], [alone.score, alone.shift_score], rtol=2e-3)


def test_objects_dictionary_batches_and_datasets_give_one_guard(pipeline):
    def collate(rows):
        texts, labels = zip(*rows, strict=True)
        return {**pipeline.tokenizer(texts, padding=True, return_tensors="pt"), "labels": torch.tensor(labels)}

    def dataset(rows):
        return datasets.Dataset.from_list([{"sentence": text, "label": label} for text, label in rows])

    forms = [
        (pipeline, lambda rows: rows),
        (pipeline.model, lambda rows: DataLoader(rows, 16, collate_fn=collate)),
        (pipeline.model, dataset),
        (pipeline.model, lambda rows: dataset(rows).map(lambda row: pipeline.tokenizer(row["sentence"]))),
        (pipeline.model, lambda rows: [(text, ["neg", "pos"][label]) for text, label in rows]),
    ]
    found = [oodscope.fit(model, form(REVIEWS[:56]), form(REVIEWS[56:])).check(MIXED[2:]) for model, form in forms]
    for other in found[1:]:
        assert other.label.tolist() == found[0].label.tolist()
        np.testing.assert_allclose(other.score, found[0].score, rtol=0.02)


def test_a_hub_name_is_saved_but_a_folder_is_not(text_guard, pipeline, tmp_path):
    text_guard.save(tmp_path / "g")
    pipeline.save_pretrained(tmp_path / "private-folder")
    for model in (None, tmp_path / "private-folder", pipeline.model):
        assert_same_findings(oodscope.load(tmp_path / "g", model, device="cpu").check(MIXED), text_guard.check(MIXED))
    oodscope.fit(tmp_path / "private-folder", unseen=TEXTS).save(tmp_path / "g")
    assert b"private-folder" not in (tmp_path / "g").read_bytes()
    with pytest.raises(OodscopeError, match="needs its model"):
        oodscope.load(tmp_path / "g").check(MIXED)
    with pytest.raises(OodscopeError, match="another model"):
        oodscope.load(tmp_path / "g", MINI_LM)


def test_a_name_in_a_guard_file_never_opens_a_folder(text_guard, tmp_path, monkeypatch):
    monkeypatch.setattr(text_guard.attachment, "hub_name", str(tmp_path))
    text_guard.save(tmp_path / "g")
    with pytest.raises(OodscopeError, match="--model"):
        oodscope.load(tmp_path / "g")


def test_text_style_notices_length(text_guard):
    restyled = [" and ".join([text] * 6) for text in TEXTS[:8]]
    assert (text_guard.check(restyled).shift_p_value <= 0.05).all()


def test_text_style_notices_spelling(shared_data):
    texts = pd.read_csv(shared_data / "sst2-val.csv").text.tolist()
    guard = oodscope.fit(None, unseen=texts[:800])
    assert (
        guard.check([text.replace("e", "3").replace("o", "0") for text in texts[800:]]).shift_p_value <= 0.05
    ).mean() > 0.7


def test_audio_style_notices_noise():
    def clips(seeds, noise):
        hums = (sound("hum", seed) for seed in seeds)
        return [
            {"array": each + noise * np.random.default_rng(0).normal(size=len(each)), "sampling_rate": 16_000}
            for each in hums
        ]

    guard = oodscope.fit(None, unseen=clips(range(80), 0))
    assert (guard.check(clips(range(80, 90), 0.03)).shift_p_value <= 0.05).all()


def test_labels_of_another_task_need_a_new_head(pipeline):
    rows = tickets("billing", "delivery", "weather")
    with pytest.raises(OodscopeError, match="--new-head"):
        oodscope.fit(pipeline, unseen=rows)
    found = oodscope.fit(pipeline, unseen=rows, new_head=True).check([text for text, _ in rows])
    assert np.mean(found.label == [label for _, label in rows]) > 0.9


def test_sentence_embeddings_are_the_librarys():
    model = SentenceTransformer(MINI_LM, device="cpu")
    for given in (model, MINI_LM):
        np.testing.assert_allclose(oodscope.extract(given, MIXED).embedding, model.encode(MIXED), atol=1e-5)


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "google/vit-base-patch16-224"])
def test_image_labels_are_the_pipelines(name, photos):
    images = [image for image, _ in photos[::2]]
    guard = oodscope.fit(name, images[:3], images[3:7], false_alarm=0.2, device="cpu")
    tested = [images[8], images[-1], images[-2].convert("L")]
    found, expected = guard.check(tested), transformers.pipeline("image-classification", name, device="cpu")(tested)
    assert found.label.tolist() == [each[0]["label"] for each in expected]
    np.testing.assert_allclose(found.softmax, [each[0]["score"] for each in expected], atol=1e-3)


def test_a_timm_object_takes_pictures_or_its_own_tensors(photos):
    model, images = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True), [i for i, _ in photos[:3]]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    tensors = torch.stack([transform(image) for image in images])
    found = [oodscope.extract(model, data).logits for data in (images, tensors)]
    for logits in found:
        torch.testing.assert_close(logits, model.eval()(tensors), atol=1e-4, rtol=1e-4)


def test_an_image_encoder_gives_its_class_token(photos):
    name, images = "facebook/dinov2-small", [image for image, _ in photos[:2]]
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name)(**inputs).pooler_output
    torch.testing.assert_close(oodscope.extract(name, images).embedding, expected, atol=1e-3, rtol=1e-3)


def test_whispers_encoder_on_a_full_window_is_the_librarys():
    name, samples = "openai/whisper-tiny", np.resize(sound("chirp", 0), 30 * 16_000)
    inputs = transformers.AutoFeatureExtractor.from_pretrained(name)(samples, sampling_rate=16_000, return_tensors="pt")
    encoder = transformers.AutoModel.from_pretrained(name).encoder
    expected, clip = (
        encoder(inputs.input_features).last_hidden_state.mean(dim=1),
        {"array": samples, "sampling_rate": 16_000},
    )
    for given in (name, encoder):
        torch.testing.assert_close(oodscope.extract(given, [clip]).embedding, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["whisper", "wav2vec2"])
def test_audio_labels_are_the_pipelines(family, tmp_path):
    """Neither family has a small public classifier, so these have the real code and random weights."""
    names = {"id2label": dict(enumerate(["yes", "no", "maybe"]))}
    if family == "whisper":
        config = transformers.WhisperConfig(d_model=24, encoder_layers=1, encoder_ffn_dim=32, **names)
        parts = transformers.WhisperForAudioClassification(config), transformers.WhisperFeatureExtractor()
    else:
        sizes = {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 32, "conv_dim": [16] * 7}
        model = transformers.Wav2Vec2ForSequenceClassification(transformers.Wav2Vec2Config(**sizes, **names))
        parts = model, transformers.Wav2Vec2FeatureExtractor()
    for part in parts:
        part.save_pretrained(tmp_path)
    clips = [{"array": sound(kind, seed), "sampling_rate": 16_000} for seed in range(4) for kind in ("hum", "hiss")]
    found = oodscope.fit(tmp_path, unseen=clips, false_alarm=0.2, device="cpu").check(clips)
    pipeline = transformers.pipeline("audio-classification", str(tmp_path), device="cpu")
    expected = [pipeline(clip["array"].astype(np.float32))[0] for clip in clips]
    assert found.label.tolist() == [each["label"] for each in expected]
    np.testing.assert_allclose(found.softmax, [each["score"] for each in expected], atol=1e-5)


def test_the_wrong_kind_of_data_or_an_unknown_model_is_refused(text_guard, photos, model, tmp_path):
    with pytest.raises(OodscopeError, match="image inputs, but this model takes text"):
        text_guard.check([photos[0][0]])
    with pytest.raises(OodscopeError, match="text inputs, but this model takes tensors"):
        oodscope.fit(model, unseen=TEXTS)
    with pytest.raises(OodscopeError, match=r"no config\.json"):
        oodscope.fit(tmp_path, unseen=TEXTS)


def test_clinc150_from_the_training_file_alone(shared_data):
    guard = oodscope.fit(None, unseen=shared_data / "clinc150-train.csv")
    sets = oodscope.evaluate(guard, shared_data / "clinc150-test.csv", novel=shared_data / "clinc150oos-test.csv").sets
    known, novel = sets["known"].outcome, sets["novel"].outcome
    print(known, novel)
    assert known.accuracy["all"] >= 0.95 and novel.counts["novel"] / novel.rows >= 0.85

"""Encoders and rerankers against Transformers: each setting of a small random model, and two published models."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from huggingface_hub import snapshot_download
from test_settings import BERT, FIELDS, INERT, LINEAR, MISSING, SIZES, STRAY, Refused

# Encoders have no cache to round, so only the order of sums differs from float64.
BOUND = 2e-5
QUERY = "w7 w9 w11"
LINES = ["w5 w6", "", " ".join(f"w{token}" for token in range(5, 25)), "  w30   w31 ?"]

OWN_FIELDS = {
    "architectures": [["Stray"], Refused(["AnyForTokenClassification"])],
    "chunk_size_feed_forward": [1],
    "eos_token_id": [7],
    "head_dim": [16, Refused(8)],
    "hidden_act": [*FIELDS["hidden_act"], MISSING],
    "max_position_embeddings": [32, MISSING],
    "pad_token_id": [1, MISSING],
    "rope_parameters": [
        {"rope_type": "default", "rope_theta": 50.0},
        {"rope_type": "dynamic", "factor": 2.0},
        Refused(LINEAR),
    ],
}
ROBERTA = [
    {"position_embedding_type": Refused("relative_key")},
    {"is_causal": Refused(True)},
    {"pad_token_id": Refused(0)},
]
OTHER_KEYS = {
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "nomic_bert": [
        {"rope_theta": 50},
        {"rope_scaling": Refused(LINEAR)},
        {"is_causal": Refused(True)},
        {"is_decoder": True},
        {"prenorm": Refused(True)},
        {"moe_every_n_layers": Refused(2)},
        {"rotary_emb_fraction": Refused(0.5)},
    ],
}


def cases():
    values = {name: [value] for name, value in (SIZES | INERT).items()} | FIELDS | OWN_FIELDS
    ignored = [STRAY, {"partial_rotary_factor": 0.5, "attention_chunk_size": 4}]
    for family, others in OTHER_KEYS.items():
        names = [field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[family])]
        # A field with no values fails here. RoBERTa differs from XLM-RoBERTa only in its tokenizer.
        changes = [{name: value} for name in names for value in values[name]]
        for change in changes * (family != "roberta") + ignored + others:
            yield pytest.param(family, change, id=f"{family} {change}")


def tokenizer_of(family):
    words = [f"w{token}" for token in range(6, 64)]
    if family == "xlm-roberta":
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "<mask>", *(f"▁{word}" for word in words)]
        return transformers.XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    if family == "roberta":
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *"Ġw?0123456789", "Ġw"]
        return transformers.RobertaTokenizer({piece: at for at, piece in enumerate(pieces)}, [("Ġ", "w")])
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "w5", *words]
    return transformers.BertTokenizer({piece: at for at, piece in enumerate(pieces)})


def save(folder, family, change, loader=transformers.AutoModel, **options):
    """Save a random model, with config.json as it is given and not as Transformers would rewrite it."""
    given = {key: value.value if isinstance(value, Refused) else value for key, value in change.items()}
    config = {key: value for key, value in (BERT | given).items() if value != MISSING}
    (folder / "config.json").write_text(text := json.dumps({"model_type": family} | config))
    model = loader.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=torch.float32)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_(1.0 if name.lower().endswith("norm.weight") else 0.0, 0.2)
    model.save_pretrained(folder, **options)
    tokenizer_of(family).save_pretrained(folder)
    (folder / "config.json").write_text(text)


def save_reranker(folder, family, change=None):
    head = {"architectures": ["AnyForSequenceClassification"], "id2label": {"0": "a"}}
    save(folder, family, head | (change or {}), transformers.AutoModelForSequenceClassification)


def edit(path, change):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | change))


@torch.no_grad()
def their_vectors(folder, lines, limit=None):
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float64)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = [tokenizer(line, truncation=bool(limit), max_length=limit, return_tensors="pt") for line in lines]
    return torch.nn.functional.normalize(torch.cat([model(**one)[0].mean(1) for one in inputs])).numpy()


@torch.no_grad()
def their_scores(folder, query, lines, limit=None):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float64)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = [tokenizer([query], [line], truncation=True, max_length=limit, return_tensors="pt") for line in lines]
    return np.array([model(**one)[0].item() for one in inputs])


@pytest.fixture
def rerank(tensorite):
    def scores(model, query, lines, *flags):
        done = tensorite("rerank", model, "-p", query, "-f", "-", "--device", "cpu", *flags, stdin="\n".join(lines))
        return np.array(json.loads(done.stdout))

    return scores


def assert_near(found, expected, bound=BOUND):
    assert found.shape == expected.shape
    assert np.linalg.norm((found - expected).reshape(len(found), -1), axis=1).max() < bound


def refusal(tensorite, folder):
    done = tensorite("convert", folder, folder / "model.gguf", "--type", "f32", may_refuse=True)
    assert done.returncode == 1
    return done.stderr.replace(str(folder), "")


@pytest.mark.parametrize(("family", "change"), list(cases()))
def test_a_setting_is_applied_or_refused_by_name(tensorite, convert, embed, tmp_path, family, change):
    save(tmp_path, family, change)
    if refused := [key for key, value in change.items() if isinstance(value, Refused)]:
        assert refused[0] in refusal(tensorite, tmp_path)
    else:
        assert_near(embed(convert(tmp_path), LINES), their_vectors(tmp_path, LINES))


def test_nomic_is_read_under_both_of_its_sets_of_names(convert, embed, tmp_path):
    save(tmp_path, "nomic_bert", {"rope_theta": 50, "layer_norm_eps": 0.1}, save_original_format=False)
    expected = their_vectors(tmp_path, LINES)
    assert_near(embed(convert(tmp_path), LINES), expected)
    own = {"n_embd": 64, "n_inner": 48, "n_layer": 2, "n_head": 4, "rotary_emb_base": 50, "layer_norm_epsilon": 0.1}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "nomic_bert", "vocab_size": 64} | own))
    assert_near(embed(convert(tmp_path), LINES), expected)


@pytest.mark.parametrize(("rope", "limit"), [("default", 20), ("dynamic", 16)])
def test_nomic_reads_past_its_positions_unless_rope_would_change(convert, embed, tmp_path, rope, limit):
    scaling = {"rope_type": rope} | ({"factor": 2.0} if rope == "dynamic" else {})
    save(tmp_path, "nomic_bert", {"max_position_embeddings": 16, "rope_parameters": scaling})
    edit(tmp_path / "sentence_bert_config.json", {"max_seq_length": 20})
    assert_near(embed(convert(tmp_path), LINES), their_vectors(tmp_path, LINES, limit))


@pytest.mark.parametrize("family", ["bert", *OTHER_KEYS])
def test_a_reranker_scores_and_cuts_pairs_as_transformers_does(convert, rerank, tmp_path, family):
    save_reranker(tmp_path, family)
    model = convert(tmp_path)
    for query, limit in [(QUERY, 100), (QUERY, 12), (LINES[2], 12), (LINES[2], 13), ("", 100)]:
        assert_near(rerank(model, query, LINES, "-c", limit), their_scores(tmp_path, query, LINES, limit))


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("bert", {"model_input_names": ["input_ids", "attention_mask"]}),
        ("bert", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("bert", {"tokenizer_class": "DistilBertTokenizer"}),
        ("bert", {"model_max_length": 9}),
        ("roberta", {"add_prefix_space": True}),
        ("xlm-roberta", {"add_prefix_space": False}),
    ],
)
def test_a_setting_of_the_tokenizer_is_applied(convert, rerank, tmp_path, family, change):
    save_reranker(tmp_path, family)
    before = their_scores(tmp_path, QUERY, LINES)
    edit(tmp_path / "tokenizer_config.json", change)
    expected = their_scores(tmp_path, QUERY, LINES)
    assert abs(expected - before).max() > 100 * BOUND
    assert_near(rerank(convert(tmp_path), QUERY, LINES), expected)


def test_positions_follow_the_padding_token(convert, embed, tmp_path):
    save(tmp_path, "xlm-roberta", {"pad_token_id": 5})
    edit(tmp_path / "tokenizer_config.json", {"pad_token": "<mask>"})
    assert_near(embed(convert(tmp_path), LINES), their_vectors(tmp_path, LINES))


def test_xlm_roberta_cuts_at_spaces_whatever_its_file_says(convert, embed, tmp_path):
    save(tmp_path, "xlm-roberta", {})
    own = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    own.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    own.save(str(tmp_path / "tokenizer.json"))
    assert_near(embed(convert(tmp_path), LINES), their_vectors(tmp_path, LINES))


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("config.json", lambda value: {"sbert_ce_default_activation_function": value}),
        ("config.json", lambda value: {"sentence_transformers": {"activation_fn": value}}),
        ("config_sentence_transformers.json", lambda value: {"activation_fn": value}),
    ],
)
def test_a_named_activation_is_applied_or_refused(tensorite, convert, rerank, tmp_path, name, place):
    save_reranker(tmp_path, "bert")
    edit(tmp_path / name, place("torch.nn.modules.activation.Sigmoid"))
    assert_near(rerank(convert(tmp_path), QUERY, LINES), 1 / (1 + np.exp(-their_scores(tmp_path, QUERY, LINES))))
    edit(tmp_path / name, place("torch.nn.modules.activation.Tanh"))
    assert "activation_f" in refusal(tensorite, tmp_path)


@pytest.mark.parametrize("change", [{"id2label": MISSING}, {"id2label": MISSING, "num_labels": 3}])
def test_a_classifier_is_refused(tensorite, tmp_path, change):
    save_reranker(tmp_path, "bert", change)
    assert "a reranker has one label" in refusal(tensorite, tmp_path)


ENGLISH = " ".join((Path(__file__).parents[1] / "peer/english.txt").read_text().split())
PASSAGES = [*ENGLISH.split(". ")[:6], "", "?", "  Déjà vu in 東京, ３.14 🦙 ", "Где находится вокзал?", ENGLISH]


def published(name):
    return snapshot_download(name, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["unigram.json"])


def test_the_multilingual_minilm_gives_its_originals_vectors(convert, embed):
    folder = published("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
    expected = their_vectors(folder, PASSAGES, 128)
    exact, rounded = (embed(convert(folder, mix), PASSAGES) for mix in ["f32", "q8_0"])
    cosine = (rounded * expected).sum(1).min()
    print(f"\nf32 is within {np.linalg.norm(exact - expected, axis=1).max():.2g}; q8_0's least cosine is {cosine:.5f}")
    assert_near(exact, expected)
    assert cosine > 0.999


def test_the_ms_marco_reranker_gives_its_originals_scores(convert, rerank):
    folder, query = published("cross-encoder/ms-marco-MiniLM-L6-v2"), "How many people live in Berlin?"
    lines = ["Berlin has 3,520,031 registered inhabitants.", "Berlin is well known for its museums.", *PASSAGES]
    expected = their_scores(folder, query, lines)
    # Scores span about 20, and the bounds are shares of that.
    for mix, share in [("f32", BOUND), ("f16", 1e-3), ("q8_0", 1e-2)]:
        found = rerank(convert(folder, mix), query, lines)
        print(f"\n{mix}: within {abs(found - expected).max():.2g}, of scores that span {np.ptp(expected):.1f}")
        assert_near(found, expected, share * np.ptp(expected))

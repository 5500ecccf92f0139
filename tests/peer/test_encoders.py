"""XLM-RoBERTa, Nomic's encoders and a reranker, as small random models that llama.cpp runs too."""

import base64
import json

import gguf
import llama_cpp
import numpy as np
import pytest
import tokenizers
from test_families import write_safetensors

# llama.cpp has GELU's tanh form, which it looks up in a table of halves.
BOUND = 2e-3
WIDTH, INNER, LAYERS, EXPERTS = 32, 64, 2, 5
LETTERS = "abcdef1"
LINES = ["a", "  fade  bead 1 ", "ｆａｃｅ①", "a b c d e f " * 5]


@pytest.fixture(scope="module")
def unigram(peer):
    """A small tokenizer of XLM-RoBERTa's kind, with SentencePiece's own table of respellings."""
    published = (peer / "source/vendor/llama.cpp/models/ggml-vocab-nomic-bert-moe.gguf").read_bytes()
    # After the key come the value's type, the items' type, their count and the bytes.
    value = published.split(b"tokenizer.ggml.precompiled_charsmap")[1]
    table = value[16 : 16 + int.from_bytes(value[8:16], "little")]
    marks = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [*marks, "▁", *LETTERS, *(f"▁{letter}" for letter in LETTERS), "ad", "ea", "ce"]
    made = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
    made.add_special_tokens(marks)
    made.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    normalizer = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}
    return json.loads(made.to_str()) | {"normalizer": normalizer}


def random_tensors(shapes):
    random = np.random.default_rng(0)
    gains = {name for name, shape in shapes.items() if len(shape) == 1 and name.endswith("weight")}
    return {name: random.normal(name in gains, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}


def modules(**shapes):
    """Each module's weight and bias."""
    weights = {f"{name}.weight": shape for name, shape in shapes.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in shapes.items()}


def roberta_shapes(is_reranker):
    square = (WIDTH, WIDTH)
    layer = {f"attention.{part}": square for part in ["self.query", "self.key", "self.value", "output.dense"]}
    layer |= {"intermediate.dense": (INNER, WIDTH), "output.dense": (WIDTH, INNER)}
    layer |= {"attention.output.LayerNorm": (WIDTH,), "output.LayerNorm": (WIDTH,)}
    shapes = {f"encoder.layer.{at}.{name}": shape for at in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"classifier.dense": square, "classifier.out_proj": (1, WIDTH)} if is_reranker else {}
    return modules(**shapes, **{"embeddings.LayerNorm": (WIDTH,)}) | {
        "embeddings.position_embeddings.weight": (66, WIDTH)
    }


def nomic_shapes():
    layer = {"attn.Wqkv": (3 * WIDTH, WIDTH), "attn.out_proj": (WIDTH, WIDTH), "mlp.fc2": (WIDTH, INNER)}
    layer |= {"mlp.fc11": (INNER, WIDTH), "mlp.fc12": (INNER, WIDTH)}
    shapes = {f"encoder.layers.{at}.{name}.weight": shape for at in range(LAYERS) for name, shape in layer.items()}
    norms = ["emb_ln", *(f"encoder.layers.{at}.norm{which}" for at in range(LAYERS) for which in "12")]
    return shapes | modules(**dict.fromkeys(norms, (WIDTH,)))


@pytest.fixture
def converted(tensorite, unigram, tmp_path):
    def convert(family, shapes, **config):
        rows = len(unigram["model"]["vocab"])
        config |= {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS, "vocab_size": rows}
        config |= {"model_type": family, "num_attention_heads": 2, "max_position_embeddings": 66, "type_vocab_size": 1}
        tokenizer = {"tokenizer_class": "XLMRobertaTokenizer"}
        for name, contents in {"config": config, "tokenizer": unigram, "tokenizer_config": tokenizer}.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(contents))
        tables = {
            "embeddings.word_embeddings.weight": (rows, WIDTH),
            "embeddings.token_type_embeddings.weight": (1, WIDTH),
        }
        write_safetensors(tmp_path / "model.safetensors", random_tensors(shapes | tables))
        tensorite("convert", tmp_path, tmp_path / "model.gguf", "--type", "f32")
        return tmp_path / "model.gguf"

    return convert


@pytest.fixture
def assert_same_vectors(tensorite, tmp_path):
    def compare(model):
        (tmp_path / "lines").write_bytes("\n".join(LINES).encode())
        tensorite("embed", model, "-f", tmp_path / "lines", "-o", tmp_path / "out.npy", "--device", "cpu")
        theirs = llama_cpp.Llama(str(model), embedding=True, n_ctx=64, verbose=False)
        expected = [theirs.embed(line, normalize=True) for line in LINES]
        distance = np.linalg.norm(np.load(tmp_path / "out.npy") - expected, axis=1).max()
        print(f"\nwithin {distance:.2g} of llama.cpp")
        assert distance < BOUND

    return compare


def test_the_peer_runs_our_xlm_roberta(converted, assert_same_vectors):
    assert_same_vectors(converted("xlm-roberta", roberta_shapes(False)))


def test_the_peer_runs_our_nomic(converted, assert_same_vectors):
    assert_same_vectors(converted("nomic_bert", nomic_shapes()))


def test_nomic_with_experts_runs_from_the_peers_keys_alone(unigram, assert_same_vectors, tmp_path):
    writer, (pieces, scores) = (
        gguf.GGUFWriter(tmp_path / "experts.gguf", "nomic-bert-moe"),
        zip(*unigram["model"]["vocab"], strict=True),
    )
    sizes = {"context_length": 64, "embedding_length": WIDTH, "feed_forward_length": INNER, "block_count": LAYERS}
    sizes |= {"attention.head_count": 2, "moe_every_n_layers": 2, "expert_count": EXPERTS, "expert_used_count": 2}
    for key, size in (sizes | {"pooling_type": 1}).items():
        writer.add_uint32(f"nomic-bert-moe.{key}", size)
    writer.add_layer_norm_eps(1e-5)
    writer.add_causal_attention(False)
    writer.add_tokenizer_model("t5")
    writer.add_token_list(pieces)
    writer.add_token_scores(scores)
    writer.add_token_types([3, 3, 3, 2] + [1] * (len(pieces) - 4))
    writer.add_precompiled_charsmap(base64.b64decode(unigram["normalizer"]["precompiled_charsmap"]))
    for key, number in {"bos_token_id": 0, "eos_token_id": 2, "unknown_token_id": 3, "token_type_count": 1}.items():
        writer.add_uint32(f"tokenizer.ggml.{key}", number)
    for key in ["add_bos_token", "add_space_prefix", "remove_extra_whitespaces"]:
        writer.add_bool(f"tokenizer.ggml.{key}", True)
    layer = {"attn_qkv": (3 * WIDTH, WIDTH), "attn_output": (WIDTH, WIDTH)}
    layer |= {"attn_output_norm": (WIDTH,), "layer_output_norm": (WIDTH,)}
    shapes = {f"blk.{at}.{name}": shape for at in range(LAYERS) for name, shape in layer.items()}
    shapes = modules(
        **shapes, **{"blk.0.ffn_up": (INNER, WIDTH), "blk.0.ffn_down": (WIDTH, INNER)}, token_embd_norm=(WIDTH,)
    )
    shapes |= {
        "blk.1.ffn_up_exps.weight": (EXPERTS, INNER, WIDTH),
        "blk.1.ffn_down_exps.weight": (EXPERTS, WIDTH, INNER),
    }
    shapes |= {"blk.1.ffn_gate_inp.weight": (EXPERTS, WIDTH), "token_embd.weight": (len(pieces), WIDTH)}
    for name, values in random_tensors(shapes).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert_same_vectors(tmp_path / "experts.gguf")


def test_the_peer_runs_our_reranker(tensorite, converted, tmp_path):
    head = {"architectures": ["XLMRobertaForSequenceClassification"], "num_labels": 1}
    model = converted("xlm-roberta", roberta_shapes(True), **head)
    (tmp_path / "lines").write_bytes("\n".join(LINES).encode())
    ours = json.loads(tensorite("rerank", model, "-p", "bad", "-f", tmp_path / "lines", "--device", "cpu").stdout)

    theirs = llama_cpp.Llama(str(model), embedding=True, n_ctx=64, verbose=False)
    assert theirs.metadata["tokenizer.ggml.add_sep_token"] == "true"
    for line, score in zip(LINES, ours, strict=True):
        # As llama-server lays out a pair.
        tokens = [*theirs.tokenize(b"bad"), 2, *theirs.tokenize(line.encode())[1:]]
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        batch = llama_cpp.llama_batch_get_one(array, len(tokens))
        assert llama_cpp.llama_decode(theirs.ctx, batch) == 0
        assert llama_cpp.llama_get_embeddings_seq(theirs.ctx, 0)[0] == pytest.approx(score, abs=BOUND)
    assert np.ptp(ours) > 10 * BOUND

"""Graphs, files and models from C, under the sanitizers."""

import json

import gguf
import numpy as np
import pytest
from nulls import declarations, with_nulls
from numpy_ops import expected
from programs import HERE, build_client, run, save

EXAMPLES = HERE / "../../examples/c-api"
SANITIZED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
both_ways = pytest.mark.parametrize("library", ["tensorite", "tensorite-static"])


@pytest.fixture
def checked(dist, tmp_path):
    """Builds and runs one of the programs here under the sanitizers, with its calls also made with null pointers."""

    def build_and_run(source, *arguments, library="tensorite"):
        header = (dist / "include/tensorite.h").read_text()
        (tmp_path / source).write_text(with_nulls((HERE / source).read_text(), header))
        program = build_client(dist, tmp_path / source, tmp_path / "program", f"-I{HERE}", *SANITIZED, library=library)
        return run(program, *arguments, cwd=tmp_path, **search_path(dist, library))

    return build_and_run


def search_path(dist, library):
    """A static program must start without one."""
    return {"LD_LIBRARY_PATH": dist / "lib"} if library == "tensorite" else {}


def test_every_function_is_tried(dist):
    names = ["api", "files", "graphs", "arrays", "ops", "models", "encoders", "engine"]
    sources = "".join((HERE / f"{name}.c").read_text() for name in names)
    functions = declarations((dist / "include/tensorite.h").read_text())
    assert len(functions) > 80 and [name for name in functions if f"OK({name}(" not in sources] == []


@both_ways
@pytest.mark.parametrize("example", ["ask.c", "chat.c"])
def test_the_example_answers_a_question(dist, chat_model, tmp_path, example, library):
    program = build_client(dist, EXAMPLES / example, tmp_path / "ask", *SANITIZED, library=library)
    assert run(program, chat_model, "Hello?", **search_path(dist, library)) == "Hé€!\n"


def test_the_ops_take_lazy_arrays(checked):
    checked("arrays.c")


def test_an_engine_streams_stops_and_cancels_replies(checked, chat_model):
    checked("engine.c", chat_model)


def test_a_model_gives_the_logits_of_the_command_and_text_makes_the_round_trip(
    checked, dist, model, chat_model, tmp_path
):
    adapter = gguf.GGUFWriter(tmp_path / "adapter.gguf", "llama")
    adapter.add_type("adapter")
    adapter.add_string("adapter.type", "lora")
    adapter.add_tensor("blk.0.ffn_up.weight.lora_a", np.eye(2, 128, dtype=np.float32))
    adapter.add_tensor("blk.0.ffn_up.weight.lora_b", np.ones((128, 2), np.float32))
    save(adapter)
    ours = np.array(checked("models.c", model, chat_model, "adapter.gguf").split(), np.float32)
    tokens, out = ",".join(str(token) for token in range(1, 120, 3)), tmp_path / "out.npy"
    run(dist / "bin/tensorite", "logits", model, "--tokens", tokens, "--device", "reference", "-o", out)
    assert ours.std() > 0.5 and ours.tobytes() == np.load(out).tobytes()


def write_bert(path, head):
    writer, random = gguf.GGUFWriter(path, "bert"), np.random.default_rng(0)
    writer.add_context_length(16)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(32)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_layer_norm_eps(1e-12)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(["[UNK]", "[CLS]", "[SEP]", "▁a", "▁b", "▁c"])
    rows = {"token_embd": 6, "position_embd": 16, "token_types": 2, "blk.0.attn_qkv": 96} | head
    for name, count in (rows | {f"blk.0.{name}": 32 for name in ["attn_output", "ffn_up", "ffn_down"]}).items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.2, (count, 32)).astype(np.float32))
    for name in ["token_embd", "blk.0.attn_output", "blk.0.layer_output"]:
        writer.add_tensor(f"{name}_norm.weight", np.ones(32, np.float32))
    save(writer)
    return path


def test_encoders_give_the_vectors_and_scores_of_the_command(checked, dist, tmp_path):
    encoder = write_bert(tmp_path / "encoder.gguf", {})
    reranker = write_bert(tmp_path / "reranker.gguf", {"cls": 32, "cls.output": 1})
    ours = np.array(checked("encoders.c", encoder, reranker).split(), np.float32)
    (tmp_path / "lines").write_text("a b c\n\nc c b a b c a\n")
    command, lines = dist / "bin/tensorite", ["-f", tmp_path / "lines", "--device", "cpu"]
    run(command, "embed", encoder, *lines, "-c", "6", "--pooling", "cls", "-o", tmp_path / "out.npy")
    scores = json.loads(run(command, "rerank", reranker, *lines, "-p", "b a"))
    assert np.ptp(scores) > 0.01
    np.testing.assert_array_equal(ours, np.float32([*np.load(tmp_path / "out.npy").flat, *scores]))


def test_a_file_is_read_and_written_again_byte_for_byte(checked, tmp_path):
    writer, kinds = gguf.GGUFWriter(tmp_path / "all.gguf", "toy"), gguf.GGUFValueType
    integers = {"u8": 200, "i8": -2, "u16": 60000, "i16": -300, "u32": 2**31, "i32": -5, "u64": 2**63, "i64": -(2**40)}
    for key, value in (integers | {"f32": 0.5, "f64": 0.1}).items():
        kind = kinds[{"u": "UINT", "i": "INT", "f": "FLOAT"}[key[0]] + key[1:]]
        writer.add_key_value(key, value, kind)
        writer.add_key_value(f"{key}s", [value, 1], kinds.ARRAY, kind)
    writer.add_bool("truth", True)
    writer.add_string("text", "héllo")
    for key, values in {"truths": [False, True], "words": ["one", "", "a\0b"], "nested": [[1, 2], [3]]}.items():
        writer.add_array(key, values)
    blocks = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("ramp", gguf.quantize(np.arange(64, dtype=np.float32).reshape(2, 32), blocks), raw_dtype=blocks)
    writer.add_tensor("halves", np.arange(6, dtype=np.float16).reshape(1, 2, 3))
    save(writer)
    whole = (tmp_path / "all.gguf").read_bytes()
    (tmp_path / "cut.gguf").write_bytes(whole[:100])
    writer = gguf.GGUFWriter(tmp_path / "f64.gguf", "toy")
    writer.add_tensor("doubles", np.zeros(3))
    save(writer)

    checked("files.c")
    assert (tmp_path / "copy.gguf").read_bytes() == whole


def test_the_example_computes_a_layer(dist, tmp_path):
    program = build_client(dist, EXAMPLES / "layer.c", tmp_path / "layer", *SANITIZED)
    assert run(program, LD_LIBRARY_PATH=dist / "lib") == "4.5 19\n10.5 0\n"


def test_states_last_between_runs_and_wrong_shapes_are_refused(checked, tmp_path):
    writer, blocks = gguf.GGUFWriter(tmp_path / "weights.gguf", "toy"), gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("w", gguf.quantize(np.repeat(np.float32([[1], [2]]), 32, 1), blocks), raw_dtype=blocks)
    save(writer)
    checked("graphs.c")


def test_every_op_agrees_with_numpy(checked):
    results = {}
    for line in checked("ops.c").splitlines():
        (name, *shape), values = (part.split() for part in line.split(":"))
        results[name] = np.array(values, np.float64).reshape([int(length) for length in shape])
    wanted = expected()
    assert results.keys() == wanted.keys()
    for name, values in results.items():
        assert values.shape == wanted[name].shape, name
        np.testing.assert_allclose(values, wanted[name], rtol=1e-5, atol=1e-5, err_msg=name)

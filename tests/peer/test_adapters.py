"""Adapters pass between us and llama.cpp, in both directions, with the same logits."""

import gguf
import numpy as np
import pytest
from engines import our_logits, peer_logits
from test_families import COMMON, FAMILIES, TOKENS, TOLERANCE, VOCABULARY, converted, error


def save(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def with_text(model):
    """The same weights, with the printable characters as a vocabulary."""
    reader, path = gguf.GGUFReader(model), model.with_name("with-text.gguf")
    family = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(path, family)
    for key, field in reader.fields.items():
        if key.startswith(family):
            writer.add_key_value(key, field.contents(), field.types[0])
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"<0x{32 + index:02X}>" for index in range(VOCABULARY)])
    writer.add_token_types([gguf.TokenType.BYTE] * VOCABULARY)
    writer.add_add_space_prefix(False)
    writer.add_add_bos_token(False)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    save(writer)
    return path


def check(tensorite, model, adapter):
    plain = our_logits(tensorite, model, TOKENS, len(TOKENS))
    for batch in (len(TOKENS), 1):
        ours = our_logits(tensorite, model, TOKENS, batch, "--lora", adapter)
        assert error(ours, peer_logits(model, TOKENS, batch, adapter=adapter)) < TOLERANCE
        assert error(ours, plain) > 50 * TOLERANCE, "this adapter would not be missed"


@pytest.mark.parametrize(("family", "alpha"), [("llama-biases", 2.0), ("qwen3", 0.0), ("qwen3moe", 6.0)])
def test_we_run_an_adapter_in_the_peers_form(family, alpha, tensorite, tmp_path):
    """It changes every matrix, with ranks that differ."""
    model, rng = converted(COMMON | FAMILIES[family], tensorite, tmp_path), np.random.default_rng(2)
    writer = gguf.GGUFWriter(tmp_path / "adapter.gguf", family.split("-")[0])
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    for index, tensor in enumerate(tensor for tensor in gguf.GGUFReader(model).tensors if tensor.data.ndim > 1):
        (*experts, outputs, inputs), rank = tensor.data.shape, 4 + index % 3
        shapes = [(outputs, rank), (inputs, rank)] if "embd" in tensor.name else [(rank, inputs), (outputs, rank)]
        for half, shape in zip("ab", shapes, strict=True):
            writer.add_tensor(f"{tensor.name}.lora_{half}", rng.normal(0, 0.1, (*experts, *shape)).astype(np.float32))
    save(writer)
    check(tensorite, model, tmp_path / "adapter.gguf")


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3moe"])
def test_the_peer_runs_an_adapter_that_we_trained(family, tensorite, tmp_path):
    model = converted(COMMON | FAMILIES[family], tensorite, tmp_path)
    (tmp_path / "text").write_text("Rivers.run.to.the.sea,and.the.sea.is.never.full.")
    flags = ["--steps", 5, "--lr", 0.003, "--rank", 4, "--alpha", 10]
    tensorite("finetune", with_text(model), "-f", tmp_path / "text", "-o", tmp_path / "a.gguf", *flags)
    check(tensorite, model, tmp_path / "a.gguf")

"""Formats and files against the Python package `gguf` and llama.cpp's tools. Run with `-s` for the figures."""

import ctypes
import json
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

QUANTIZED = ["q8_0", "q6_k", "q5_k", "q5_1", "q5_0", "q4_k", "q4_1", "q4_0", "iq4_nl", "q3_k", "q2_k"]
MIXES = [name for name in QUANTIZED if name not in ("q5_k", "q4_k", "q3_k")]
MIXES += ["f16", "bf16", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_l", "q3_k_m", "q3_k_s"]


def write(path, tensors, keys=None):
    """`tensors` maps names to arrays, or to raw bytes with their type."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in (keys or {}).items():
        {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)](key, value)
    for name, tensor in tensors.items():
        data, raw_type = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=raw_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def listing(tensorite, path):
    return json.loads(tensorite("inspect", path, "--json").stdout)


def random_blocks(kind):
    values, size = gguf.GGML_QUANT_SIZES[kind]
    return np.random.default_rng(kind).integers(256, size=(1024, 1024 // values * size), dtype=np.uint8), kind


@pytest.mark.parametrize("name", ["f16", "bf16", *QUANTIZED])
def test_random_blocks_decode_bit_for_bit(name, tensorite, tmp_path):
    blocks = random_blocks(Type[name.upper()])
    tensorite("convert", write(tmp_path / "in", {"t.weight": blocks}), tmp_path / "out", "--type", "f32")
    found = gguf.GGUFReader(tmp_path / "out").tensors[0].data
    with np.errstate(invalid="ignore"):
        expected = gguf.dequantize(*blocks)
    # Which NaN an operation gives is up to the processor and the compiler.
    numbers = ~np.isnan(expected)
    assert np.array_equal(np.isnan(found), ~numbers)
    assert np.array_equal(found.view(np.uint32)[numbers], expected.view(np.uint32)[numbers])


def test_every_type_is_listed_with_ggml_s_name_and_size(tensorite, peer, tmp_path):
    ggml = ctypes.CDLL(str(peer / "build" / "bin" / "libggml-base.so"))
    ggml.ggml_type_name.restype = ctypes.c_char_p
    current = [number for number in range(44) if ggml.ggml_blck_size(number)]
    header = b"GGUF" + np.uint32(3).tobytes() + np.uint64([len(current), 0]).tobytes()
    for index, number in enumerate(current):
        header += np.uint64(2).tobytes() + b"%02d" % number + np.uint32(1).tobytes() + np.uint64(256).tobytes()
        header += np.uint32(number).tobytes() + np.uint64(index * 2048).tobytes()
    (tmp_path / "types").write_bytes(header + bytes(32 + 2048 * len(current)))
    found = [(tensor["type"], tensor["bytes"]) for tensor in listing(tensorite, tmp_path / "types")["tensors"]]
    names = [ggml.ggml_type_name(number).decode().lower() for number in current]
    sizes = [ggml.ggml_row_size(number, ctypes.c_int64(256)) for number in current]
    assert found == list(zip(names, sizes, strict=True))


@pytest.fixture(scope="module")
def real_weights(smollm2_f16, tmp_path_factory):
    """The first 128 rows of each of SmolLM2's down projections, whose rows are whole blocks in every format."""
    tensors = gguf.GGUFReader(smollm2_f16).tensors
    rows = np.concatenate([tensor.data[:128] for tensor in tensors if "ffn_down" in tensor.name]).astype(np.float32)
    return rows, write(tmp_path_factory.mktemp("weights") / "in", {"t.weight": rows})


@pytest.mark.parametrize("name", QUANTIZED)
def test_real_weights_come_back_closer_than_from_ggml(name, real_weights, tensorite, peer, tmp_path):
    (rows, source), kind = real_weights, Type[name.upper()]
    tensorite("convert", source, tmp_path / "out", "--type", name)
    ours = gguf.GGUFReader(tmp_path / "out").tensors[0]
    assert ours.tensor_type == kind

    theirs = np.zeros(ours.data.shape, np.uint8)
    ggml = ctypes.CDLL(str(peer / "build" / "bin" / "libggml-base.so"))
    ggml.ggml_quantize_chunk(kind, rows.ctypes, theirs.ctypes, *map(ctypes.c_int64, (0, *rows.shape)), None)
    errors = [np.linalg.norm(gguf.dequantize(data, kind) - rows) / np.linalg.norm(rows) for data in (ours.data, theirs)]
    print(f"{name}: relative error {errors[0]:.3%}, ggml's {errors[1]:.3%}")
    assert errors[0] <= errors[1]


def random_model(path, layers, width, kv_heads, tied=False, experts=0):
    """A Llama with just enough in it for llama-quantize."""
    shapes = {"token_embd": (8, width), "output_norm": (width,)} | ({} if tied else {"output": (8, width)})
    stack, suffix = ((experts,), "_exps") if experts else ((), "")
    for layer in range(layers):
        parts = {f"attn_{part}": (2, width) for part in ("q", "k", "v", "output")} | {"attn_norm": (width,)}
        parts |= {f"ffn_{part}{suffix}": (*stack, 2, width) for part in ("gate", "up", "down")}
        parts |= {"ffn_gate_inp": (experts, width)} if experts else {}
        shapes |= {f"blk.{layer}.{part}": shape for part, shape in parts.items()}
    keys = {"block_count": layers, "context_length": 64, "embedding_length": width, "feed_forward_length": width}
    keys |= {"attention.head_count": 8, "attention.head_count_kv": kv_heads, "attention.layer_norm_rms_epsilon": 1e-5}
    keys |= {"vocab_size": 8} | ({"expert_count": experts, "expert_used_count": 2} if experts else {})
    rng = np.random.default_rng(0)
    tensors = {f"{name}.weight": rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return write(path, tensors, {f"llama.{key}": value for key, value in keys.items()})


@pytest.mark.parametrize(
    "outline",
    [
        {"layers": 18, "width": 256, "kv_heads": 2},
        {"layers": 30, "width": 96, "kv_heads": 4, "tied": True},
        {"layers": 9, "width": 256, "kv_heads": 8, "tied": True},
        {"layers": 16, "width": 256, "kv_heads": 2, "experts": 8},
        {"layers": 16, "width": 256, "kv_heads": 1, "experts": 12},
        {"layers": 80, "width": 256, "kv_heads": 1},
    ],
    ids=lambda outline: "-".join(f"{key}{value}" for key, value in outline.items()),
)
def test_mixes_choose_the_types_that_llama_quantize_does(outline, tensorite, llama, tmp_path):
    source = random_model(tmp_path / "in", **outline)
    for mix in MIXES:
        tensorite("convert", source, tmp_path / "ours", "--type", mix)
        llama("quantize", source, tmp_path / "theirs", mix, 1)
        ours, theirs = (listing(tensorite, tmp_path / name) for name in ("ours", "theirs"))
        assert {t["name"]: t for t in ours["tensors"]} == {t["name"]: t for t in theirs["tensors"]}, mix
        assert ours["metadata"] == theirs["metadata"], mix


def test_parts_from_llama_gguf_split_join_into_the_same_file(tensorite, llama, tmp_path):
    source = random_model(tmp_path / "in", layers=2, width=256, kv_heads=2)
    llama("gguf-split", "--split-max-tensors", 7, "--no-tensor-first-split", source, tmp_path / "part")
    first, *others = sorted(tmp_path.glob("part-*"))
    assert len(others) == 3
    tensorite("convert", first, tmp_path / "joined", "--type", "f32")
    tensorite("convert", source, tmp_path / "whole", "--type", "f32")
    assert (tmp_path / "joined").read_bytes() == (tmp_path / "whole").read_bytes()


@pytest.fixture(scope="module")
def perplexity(llama, tmp_path_factory):
    """llama-perplexity on the start of four licences that Debian ships, in chunks of 512 tokens."""
    licences = [Path("/usr/share/common-licenses", name) for name in ("GPL-3", "Apache-2.0", "GFDL-1.3", "MPL-2.0")]
    text = tmp_path_factory.mktemp("text") / "licences.txt"
    text.write_text("\n".join(" ".join(path.read_text().split()[:450]) for path in licences))

    def measure(model):
        done = llama("perplexity", "-m", model, "-f", text, "-c", 512, "--chunks", 4)
        return float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1])

    return measure


@pytest.mark.parametrize("mix", ["f16", "q8_0", "q5_k_m", "q4_k_m", "q4_0", "iq4_nl"])
def test_our_files_predict_as_well_in_llama_cpp_as_its_own(
    mix, smollm2, smollm2_by_peer, perplexity, tensorite, tmp_path
):
    tensorite("convert", smollm2, tmp_path / "ours.gguf", "--type", mix)
    ours, theirs = perplexity(tmp_path / "ours.gguf"), perplexity(smollm2_by_peer(mix))
    (tmp_path / "ours.gguf").unlink()
    print(f"{mix}: perplexity {ours:.3f}, llama-quantize's {theirs:.3f}, ratio {ours / theirs:.4f}")
    assert ours <= 1.01 * theirs
    # Both files descend from our conversion. A fault in that would leave the ratio alone, but not this.
    assert ours < 30

"""Formats and files against the Python package `gguf` and llama.cpp's tools. Run with `-s` for the figures."""

import ctypes
import json
import re
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

QUANTIZED = ["q8_0", "q6_k", "q5_k", "q5_1", "q5_0", "q4_k", "q4_1", "q4_0", "iq4_nl", "q3_k", "q2_k"]
QUANTIZED += ["iq4_xs", "iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s"]
QUANTIZED += ["tq2_0", "tq1_0", "q2_0", "q1_0", "mxfp4", "nvfp4", "f8_e4m3"]
MIXES = [name for name in QUANTIZED if name not in ("q5_k", "q4_k", "q3_k", "mxfp4", "nvfp4", "f8_e4m3")]
MIXES += ["iq3_m", "iq3_xs", "iq2_m", "q2_k_s", "mxfp4_moe"]
MIXES += ["f16", "bf16", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_l", "q3_k_m", "q3_k_s"]
# llama-quantize makes these only with an importance matrix.
NARROW = ["iq3_xs", "iq3_xxs", "iq2_m", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s", "q2_k_s"]


def write(path, tensors, keys=None):
    """`tensors` maps names to arrays."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in (keys or {}).items():
        adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, list: writer.add_array}
        adders[type(value)](key, value)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def listing(tensorite, path):
    return json.loads(tensorite("inspect", path, "--json").stdout)


class Format:
    """One of ggml's types, with ggml's own code for it."""

    def __init__(self, peer, name):
        self.ggml = ctypes.CDLL(str(peer / "build" / "bin" / "libggml-base.so"))
        self.ggml.ggml_type_name.restype = ctypes.c_char_p
        self.name = name.replace("_k", "_K")
        self.id = next(number for number in range(44) if self.ggml.ggml_type_name(number).decode() == self.name)

    def size(self, values):
        return self.ggml.ggml_row_size(self.id, ctypes.c_int64(values))

    def decode(self, blocks, shape):
        values = np.empty(shape, np.float32)
        floats = {"f16": "ggml_fp16_to_fp32_row", "bf16": "ggml_bf16_to_fp32_row"}
        function = getattr(self.ggml, floats.get(self.name, f"dequantize_row_{self.name}"))
        function(blocks.ctypes, values.ctypes, ctypes.c_int64(values.size))
        return values

    def encode(self, rows, importance):
        if importance is None and self.ggml.ggml_quantize_requires_imatrix(self.id) & 1:
            importance = np.ones(rows.shape[1], np.float32)
        blocks, shape = np.zeros(self.size(rows.size), np.uint8), map(ctypes.c_int64, (0, *rows.shape))
        costs = None if importance is None else importance.ctypes
        self.ggml.ggml_quantize_chunk(self.id, rows.ctypes, blocks.ctypes, *shape, costs)
        return blocks


def last_bytes(path, count):
    """The only tensor of a file, if it needs no padding. The package `gguf` does not know every type."""
    return np.frombuffer(path.read_bytes()[-count:], np.uint8)


@pytest.mark.parametrize("name", ["f16", "bf16", *QUANTIZED])
def test_random_blocks_decode_bit_for_bit(name, tensorite, peer, tmp_path):
    kind, shape = Format(peer, name), (1024, 1024)
    blocks = np.random.default_rng(kind.id).integers(256, size=kind.size(1 << 20), dtype=np.uint8)
    header = struct.pack("<4sIQQQ8sIQQIQ", b"GGUF", 3, 1, 0, 8, b"t.weight", 2, *shape, kind.id, 0)
    (tmp_path / "in").write_bytes(header.ljust(96, b"\0") + blocks.tobytes())
    tensorite("convert", tmp_path / "in", tmp_path / "out", "--type", "f32")
    found, expected = gguf.GGUFReader(tmp_path / "out").tensors[0].data, kind.decode(blocks, shape)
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
def imatrix(llama, smollm2_f16, tmp_path_factory):
    """SmolLM2's importance matrix, from a licence that the perplexity is not measured on."""
    path, text = tmp_path_factory.mktemp("imatrix") / "imatrix.gguf", "/usr/share/common-licenses/Artistic"
    llama("imatrix", "-m", smollm2_f16, "-f", text, "-o", path, "-c", 512, "--chunks", 1, "--no-ppl")
    return path


@pytest.fixture(scope="module")
def real_weights(smollm2_f16, imatrix, tmp_path_factory):
    """Eight rows of each of SmolLM2's down projections, which are whole blocks in every format, joined end to end."""
    tensors = [tensor for tensor in gguf.GGUFReader(smollm2_f16).tensors if "ffn_down" in tensor.name]
    sums = {tensor.name: tensor.data.reshape(-1) for tensor in gguf.GGUFReader(imatrix).tensors}
    rows = np.hstack([tensor.data[:8] for tensor in tensors]).astype(np.float32)
    importance = np.hstack([sums[f"{tensor.name}.in_sum2"] for tensor in tensors])
    # Without this, the few columns with huge inputs would decide the comparison alone.
    importance = (importance.reshape(-1, 256) / importance.reshape(-1, 256).mean(1, keepdims=True)).reshape(-1)
    folder = tmp_path_factory.mktemp("weights")
    write(folder / "imatrix", {"t.weight.in_sum2": importance})
    return rows, importance, write(folder / "in", {"t.weight": rows})


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", QUANTIZED)
def test_real_weights_come_back_as_close_as_from_ggml(name, weighted, real_weights, tensorite, peer, tmp_path):
    (rows, importance, source), kind = real_weights, Format(peer, name)
    flags = ["--imatrix", source.with_name("imatrix")] if weighted else []
    tensorite("convert", source, tmp_path / "out", "--type", name, "--pure", *flags)
    assert listing(tensorite, tmp_path / "out")["tensors"][0]["type"] == name

    both = last_bytes(tmp_path / "out", kind.size(rows.size)), kind.encode(rows, importance if weighted else None)
    costs = np.sqrt(importance) if weighted else 1
    ours, theirs = (np.linalg.norm(costs * (kind.decode(blocks, rows.shape) - rows)) for blocks in both)
    print(f"{name}: {ours / theirs:.3f} times ggml's error")
    assert ours <= (1.02 if weighted else 1) * theirs


def random_model(path, layers, width, kv_heads, tied=False, experts=0):
    """A Llama with just enough in it for llama-quantize, and beside it an importance matrix."""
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
    matrices = {name: tensor for name, tensor in tensors.items() if name.startswith("blk.") and tensor.ndim > 1}
    sums = {f"{name}.in_sum2": np.atleast_2d((tensor**2).sum(-2)) for name, tensor in matrices.items()}
    counts = {name.replace("in_sum2", "counts"): np.ones((len(rows), 1), np.float32) for name, rows in sums.items()}
    about = {"imatrix.datasets": ["texts/random"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}
    write(path.with_name("imatrix"), sums | counts, about)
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
    plain = [(mix, []) for mix in MIXES if mix not in NARROW]
    weighted = [(mix, ["--imatrix", tmp_path / "imatrix"]) for mix in [*NARROW, "q4_0", "q5_0", "iq4_nl", "iq4_xs"]]
    for mix, flags in plain + weighted:
        # llama-quantize has nothing to fall back on here.
        if mix == "q1_0" and outline["width"] % 128:
            continue
        tensorite("convert", source, tmp_path / "ours", "--type", mix, *flags)
        llama("quantize", *flags, source, tmp_path / "theirs", mix, 1)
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
def text(tmp_path_factory):
    """The start of four licences that Debian ships."""
    licences = [Path("/usr/share/common-licenses", name) for name in ("GPL-3", "Apache-2.0", "GFDL-1.3", "MPL-2.0")]
    text = tmp_path_factory.mktemp("text") / "licences.txt"
    text.write_text("\n".join(" ".join(path.read_text().split()[:450]) for path in licences))
    return text


@pytest.fixture(scope="module")
def perplexity(llama, text):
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


def test_both_forms_of_llama_imatrix_s_file_improve_a_narrow_mix_as_in_llama_quantize(
    smollm2_f16, imatrix, llama, text, tensorite, tmp_path
):
    """At two bits, files that are equally far from the model differ by percents in perplexity, so this takes the KL."""
    old, out, base = tmp_path / "imatrix.dat", tmp_path / "out.gguf", ("--kl-divergence-base", tmp_path / "logits")
    llama("perplexity", "-m", smollm2_f16, "-f", text, "-c", 512, "--chunks", 4, *base)

    def divergence():
        done = llama("perplexity", "-m", out, "-c", 512, "--kl-divergence", *base)
        return map(float, re.search(r"Mean +KLD: +([\d.]+) ± +([\d.]+)", done.stdout + done.stderr).groups())

    llama("imatrix", "-m", smollm2_f16, "--in-file", imatrix, "--output-format", "dat", "-o", old)
    llama("quantize", "--imatrix", imatrix, smollm2_f16, out, "iq2_xs")
    theirs, standard_error = divergence()
    for file in (imatrix, old):
        tensorite("convert", smollm2_f16, out, "--type", "iq2_xs", "--imatrix", file)
        ours, _ = divergence()
        print(f"iq2_xs with {file.name}: mean KL {ours:.3f}, llama-quantize's {theirs:.3f} ± {standard_error:.3f}")
        assert ours <= theirs + 2 * standard_error
    out.unlink()
    base[1].unlink()

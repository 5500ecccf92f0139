"""Each family against Transformers in float64, and its files between us and llama.cpp.

The environment also names llama.cpp's folder (`PEER`), as for `tests/peer`.
"""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import tokenizers
import torch
import transformers
from gguf import GGUFReader, GGUFWriter
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tiny import BOUND, MODELS, error, our_logits
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

# Several windows long, and longer than the ring that batches of 7 get.
TOKENS = np.random.default_rng(0).integers(64, size=48).tolist()

YARN = {"rope_type": "yarn", "rope_theta": 1.5e5, "factor": 4.0, "original_max_position_embeddings": 32}
# llama.cpp ignores these settings in these families, so they are turned off where it is the judge.
FOR_THE_PEER = {
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {"use_sliding_window": False},
    "qwen3_moe": {"use_sliding_window": False, "norm_topk_prob": True},
    "gpt_oss": {"rope_parameters": YARN | {"truncate": True}},
    # Its converter needs these keys, which published folders have.
    "deepseek_v3": {"scoring_func": "sigmoid"},
    "glm4_moe_lite": {"scoring_func": "sigmoid", "first_k_dense_replace": 1},
    "minimax_m2": {"scoring_func": "sigmoid"},
    "gpt2": {"n_ctx": 128},
    # And it knows the indexer's layers only by this name, which they also have.
    "qwen4_exp_text": {"layer_types": ["linear_attention", "full_attention"]},
}
# And it is misled by these, which they lack.
UNPUBLISHED = {
    "mamba2": ["intermediate_size"],
    "nemotron_h": [
        "num_experts_per_tok",
        "n_routed_experts",
        "n_group",
        "topk_group",
        "layers_block_type",
        "rms_norm_eps",
    ],
    "nemotron_h with experts": ["layers_block_type", "rms_norm_eps"],
    "lfm2_moe": ["rms_norm_eps"],
}
PEER_MODELS = [name for name in MODELS if name != "ministral"]


def converted(tensorite, folder, *flags):
    tensorite("convert", folder, folder / "model.gguf", *(flags or ["--type", "f32"]))
    return folder / "model.gguf"


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_float64_however_they_are_fed(name, tensorite, tmp_path):
    tiny.save(tmp_path, MODELS[name])
    exact, model = tiny.exact_logits(tiny.load(tmp_path), TOKENS), converted(tensorite, tmp_path)
    errors = [error(our_logits(tensorite, model, TOKENS, "--batch", batch), exact) for batch in (len(TOKENS), 7, 1)]
    print(f"{name}: {max(errors):.1e} from float64")
    assert max(errors) < BOUND


@pytest.fixture(scope="module")
def peer_logits():
    """llama.cpp's logits for a file. Its Python is another, so one process answers for all."""
    script = """
import json, sys, engines, numpy
for model, tokens, batch in map(json.loads, sys.stdin):
    numpy.save(model + ".npy", engines.peer_logits(model, tokens, batch, flash=False))
    print(flush=True)
"""
    command = [Path(os.environ["PEER"]) / "venv/bin/python", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[1] / "peer", **pipes) as process:

        def ask(model, tokens=TOKENS, batch=7):
            print(json.dumps([str(model), tokens, batch]), file=process.stdin, flush=True)
            assert process.stdout.readline(), f"llama.cpp failed on {model}"
            return np.load(f"{model}.npy")

        yield ask


@pytest.fixture(scope="module")
def peer_convert():
    """llama.cpp's converter, without a vocabulary. It needs its own version of `gguf`, so it too gets a process."""
    script = """
import json, logging, pathlib, sys, traceback
logging.disable()
sys.path.insert(0, "gguf-py")
import conversion, gguf
for line in sys.stdin:
    folder = pathlib.Path(line.strip())
    config = json.loads((folder / "config.json").read_text())
    usual = conversion.get_model_class(config["architectures"][0].replace("UnifiedForCausalLM", "ForCausalLM"))
    def set_vocab(self):
        self.gguf_writer.add_tokenizer_model("no_vocab")
        self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])
    usual.set_vocab, usual.no_mtp = set_vocab, not config.get("has_drafts")
    getattr(usual, "Ministral3Model", usual).set_vocab = set_vocab
    try:
        usual(folder, gguf.LlamaFileType.ALL_F32, folder / "theirs.gguf", hparams=config).write()
    except Exception:
        traceback.print_exc()
    print(flush=True)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    source = Path(os.environ["PEER"]) / "source/vendor/llama.cpp"
    with subprocess.Popen([sys.executable, "-B", "-c", script], cwd=source, **pipes) as process:

        def ask(folder):
            # It trims Gemma's embedding to this list.
            (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * 64}, "added_tokens": []}))
            print(folder, file=process.stdin, flush=True)
            assert process.stdout.readline(), f"llama.cpp's converter failed on {folder}"
            (folder / "tokenizer.json").unlink()
            return folder / "theirs.gguf"

        yield ask


def save_whole(folder, name):
    """With every setting written out, as in a published folder."""
    config = MODELS[name] | FOR_THE_PEER.get(name, {})
    tiny.save(folder, config)
    model = tiny.load(folder)
    model.config.architectures = [type(model).__name__]
    written = json.loads(model.config.to_json_string(use_diff=False)) | {"dtype": "float32"}
    written = {key: value for key, value in (written | config).items() if key not in UNPUBLISHED.get(name, [])}
    (folder / "config.json").write_text(json.dumps(written))
    return tiny.exact_logits(model, TOKENS)


@pytest.mark.parametrize("name", PEER_MODELS)
def test_each_program_runs_the_others_conversion(name, tensorite, peer_logits, peer_convert, tmp_path):
    exact = save_whole(tmp_path, name)
    ours = converted(tensorite, tmp_path)
    found = our_logits(tensorite, ours, TOKENS)
    errors = error(peer_logits(ours), found), error(our_logits(tensorite, peer_convert(tmp_path), TOKENS), found)
    print(f"{name}: llama.cpp is {errors[0]:.1e} from us, and its conversion {errors[1]:.1e} from ours")
    assert max(errors) < BOUND and error(found, exact) < BOUND


@pytest.mark.parametrize("name", PEER_MODELS)
def test_each_program_runs_the_others_quantized_file(name, tensorite, peer_logits, peer_convert, tmp_path):
    """Published files are quantized, and the two programs differ on which small tensors stay floats, and in what rank."""
    exact, theirs = save_whole(tmp_path, name), tmp_path / "quantized.gguf"
    command = [Path(os.environ["PEER"]) / "build/bin/llama-quantize", peer_convert(tmp_path), theirs, "q8_0", "1"]
    subprocess.run(command, check=True, capture_output=True)
    for found in our_logits(tensorite, theirs, TOKENS), peer_logits(converted(tensorite, tmp_path, "--type", "q8_0")):
        # Rounding sends a few tokens to other experts, so the median token is judged.
        assert np.median(np.linalg.norm(found - exact, axis=1) / np.linalg.norm(exact, axis=1)) < 0.05


@pytest.mark.parametrize("repository", os.environ.get("PUBLISHED", "openai-community/gpt2").split())
def test_published_weights_diverge_no_more_than_in_the_peer(repository, tensorite, peer_logits, tmp_path):
    """The bound is that of `tests/peer/test_accuracy.py`. `PUBLISHED` names other models on the hub."""
    folder, model = Path(os.environ["PEER"]) / "models" / repository, tmp_path / "model.gguf"
    if not (folder / "model.safetensors").exists():
        files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
        snapshot_download(repository, allow_patterns=files, local_dir=folder)
    text = (Path(__file__).parents[1] / "peer/english.txt").read_text()
    tokens = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[:128]
    exact = torch.tensor(tiny.exact_logits(tiny.load(folder), tokens)).log_softmax(1)
    for mix in ("f16", "q8_0"):
        tensorite("convert", folder, model, "--type", mix)
        both = our_logits(tensorite, model, tokens), peer_logits(model, tokens, len(tokens))
        ours, theirs = ((exact.exp() * (exact - torch.tensor(it).double().log_softmax(1))).sum(1).mean() for it in both)
        print(f"{repository} in {mix}: a mean KL of {ours:.3g}, and llama.cpp {theirs:.3g}")
        assert ours <= 1.15 * theirs + 0.0002
    model.unlink()


def test_mxfp4_experts_keep_their_values(tensorite, peer_convert, tmp_path):
    save_whole(tmp_path, "gpt_oss")
    model, tensors = tiny.load(tmp_path), load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, columns, rows = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, tmp_path / "changed")
    (tmp_path / "changed").replace(tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    found = our_logits(tensorite, converted(tensorite, tmp_path), TOKENS)
    assert error(found, tiny.exact_logits(model, TOKENS)) < BOUND

    files = [converted(tensorite, tmp_path, "--type", "q8_0"), peer_convert(tmp_path)]
    ours, theirs = ({it.name: it for it in GGUFReader(file).tensors if "exps.weight" in it.name} for file in files)
    assert len(ours) == 6 and all(it.tensor_type.name == "MXFP4" for it in ours.values())
    assert all(np.array_equal(ours[name].data, theirs[name].data) for name in ours)


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
WITH_TOWERS = {
    "gemma3": ("gemma3_text", TOWER | {"image_size": 8, "patch_size": 4}),
    "gemma4": ("gemma4_text", TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}),
    "gemma4_unified": ("gemma4_unified_text", {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4}),
    "lfm2_vl": ("lfm2", TOWER),
    "mistral3": ("ministral3", TOWER | {"model_type": "pixtral", "image_size": 8, "patch_size": 4}),
    "qwen3_5": ("qwen3_5_text", QWEN_TOWER),
    "qwen4_exp": ("qwen4_exp_text", QWEN_TOWER),
}


@pytest.mark.parametrize("name", WITH_TOWERS)
def test_a_folder_with_a_vision_tower_runs_as_its_text_model(name, tensorite, tmp_path):
    (text, tower), loader = WITH_TOWERS[name], transformers.AutoModelForImageTextToText
    # Qwen4-Exp's n-grams stop at its text model's own end token, and not at this one.
    config = {"model_type": name, "text_config": MODELS[text], "vision_config": tower, "eos_token_id": TOKENS[5]}
    tiny.save(tmp_path, config, loader)
    done = tensorite("convert", tmp_path, tmp_path / "model.gguf", "--type", "f32")
    assert "only its text model" in done.stderr
    found = our_logits(tensorite, tmp_path / "model.gguf", TOKENS)
    assert error(found, tiny.exact_logits(tiny.load(tmp_path, loader), TOKENS)) < BOUND


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_next", "glm4_moe_lite"])
def test_a_layer_for_multi_token_prediction_is_kept_and_changes_no_logit(name, tensorite, peer_logits, tmp_path):
    exact, tensors = save_whole(tmp_path, name), load_file(tmp_path / "model.safetensors")
    layer, prefix, extra = (
        ("model.layers.2.", "model.layers.2.", ["eh_proj", "enorm", "hnorm", "shared_head.norm"])
        if name.startswith("glm")
        else ("mtp.layers.0.", "mtp.", ["fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"])
    )
    last = {key: value.clone() for key, value in tensors.items() if key.startswith("model.layers.1.")}
    tensors |= {key.replace("model.layers.1.", layer): value for key, value in last.items()}
    tensors |= {f"{prefix}{part}.weight": torch.rand((64, 128) if part == extra[0] else 64) for part in extra}
    save_file(tensors, tmp_path / "changed")
    (tmp_path / "changed").replace(tmp_path / "model.safetensors")
    model = converted(tensorite, tmp_path)

    kept = {tensor.name: tensor.data for tensor in GGUFReader(model).tensors}
    assert np.array_equal(kept["blk.2.nextn.eh_proj.weight"], tensors[f"{prefix}{extra[0]}.weight"])
    assert np.array_equal(kept["blk.2.attn_output.weight"], kept["blk.1.attn_output.weight"])
    assert max(error(found, exact) for found in (our_logits(tensorite, model, TOKENS), peer_logits(model))) < BOUND


# For each, a folder's layers that serve as those for drafts, and the shapes of their other tensors.
DRAFTS = {
    "qwen4_exp_text": (
        {"model.layers.1.": "mtp.layers.0.", "model.hyper_connection_mixer.": "mtp.hyper_connection_mixer."},
        {"fc_embedding": (64, 64), "fc_hidden": (64, 64), "pre_fc_norm_embedding": 64, "pre_fc_norm_hidden": 256},
    ),
    "nemotron_h with experts": (
        {"backbone.layers.0.": "mtp.layers.0.", "backbone.layers.1.": "mtp.layers.1."},
        {"layers.0.eh_proj": (64, 128), "layers.0.enorm": 64, "layers.0.hnorm": 64, "layers.1.final_layernorm": 64},
    ),
}


def add_drafts(folder, name, **settings):
    (sources, others), tensors = DRAFTS[name], load_file(folder / "model.safetensors")
    for (old, new), key in itertools.product(sources.items(), list(tensors)):
        if key.startswith(old):
            tensors[key.replace(old, new)] = torch.rand_like(tensors[key])
    tensors |= {f"mtp.{module}.weight": torch.rand(shape) for module, shape in others.items()}
    save_file(tensors, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))


@pytest.mark.parametrize("name", DRAFTS)
def test_so_is_one_of_another_layout_as_the_peer_keeps_it(name, tensorite, peer_logits, peer_convert, tmp_path):
    exact = save_whole(tmp_path, name)
    add_drafts(tmp_path, name, has_drafts=True, num_nextn_predict_layers=1, mtp_num_hidden_layers=1)
    files, prefix = (
        (converted(tensorite, tmp_path), peer_convert(tmp_path)),
        f"blk.{MODELS[name]['num_hidden_layers']}.",
    )
    ours, theirs = ({it.name: it.data for it in GGUFReader(file).tensors if prefix in it.name} for file in files)
    for whole in [key for key in theirs if "_down_inject" in key]:
        ours[whole] = np.concatenate([ours.pop(whole.replace("down_inject", part)) for part in ("down", "inject")])
    if name.startswith("nemotron"):
        # It deals the halves of each head alternately, which changes no score in attention that has no rope.
        for key in (f"{prefix}attn_q.weight", f"{prefix}attn_k.weight"):
            ours[key] = ours[key].reshape(-1, 2, 16, 64).swapaxes(1, 2)
    assert f"{prefix}nextn.eh_proj.weight" in ours
    np.testing.assert_equal(*({key: data.ravel() for key, data in it.items()} for it in (ours, theirs)))
    found = [*(our_logits(tensorite, file, TOKENS) for file in files), peer_logits(files[0])]
    assert max(error(logits, exact) for logits in found) < BOUND


def test_other_kinds_of_nemotrons_drafts_are_refused_by_name(tensorite, tmp_path):
    tiny.save(tmp_path, MODELS["nemotron_h with experts"])
    add_drafts(tmp_path, "nemotron_h with experts", mtp_layers_block_type=["mamba", "moe"])
    done = tensorite("convert", tmp_path, tmp_path / "model.gguf", "--type", "f32", may_refuse=True)
    assert "mtp_layers_block_type" in done.stderr


# In each, the modules whose columns GGUF does not reorder. Their rows may be, since the second halves start as zeros.
ATTENTION = {"attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_output": "self_attn.o_proj"}
LATENT = {"attn_q_b": "self_attn.q_b_proj", "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa"}
DELTA = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
}
STREAMS = {
    "hc_attn_down": "attn_hyper_connection.input_mix_weight_down",
    "hc_ffn_inject": "mlp_hyper_connection.block_inject_weight",
    "ple_key": "ple.key_proj",
    "ple_value": "ple.value_proj",
}
TRAINED = {
    "gemma4_text": ATTENTION | {"ffn_down": "mlp.down_proj"},
    "gpt_oss": ATTENTION,
    "qwen3_5_text": ATTENTION | DELTA,
    "qwen4_exp_text": ATTENTION | DELTA | STREAMS,
    "granitemoehybrid": ATTENTION | {"ssm_in": "mamba.in_proj", "ssm_out": "mamba.out_proj"},
    "glm4_moe_lite": LATENT | {"ffn_up_shexp": "mlp.shared_experts.up_proj"},
}
TEXTS = ["the quick brown fox jumps over it", "a lazy dog", "pack my box with jugs"]
RANK, RATE, STEPS = 4, 0.01, 5


def add_adapter(model, modules, architecture, path):
    """Give the model new pairs, and write the same for us. Returns their tensors."""
    writer, parameters, found = GGUFWriter(path, architecture), [], dict(model.named_modules())
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    for layer, (ours, theirs) in itertools.product(range(model.config.num_hidden_layers), modules.items()):
        if module := found.get(f"model.layers.{layer}.{theirs}"):
            down = (torch.rand(RANK, module.in_features) - 0.5).double().requires_grad_()
            up = torch.zeros(module.out_features, RANK, dtype=torch.float64, requires_grad=True)
            module.register_forward_hook(lambda _, inputs, output, a=down, b=up: output + inputs[0] @ a.T @ b.T)
            for half, values in {"a": down, "b": up}.items():
                writer.add_tensor(f"blk.{layer}.{ours}.weight.lora_{half}", values.detach().float().numpy())
            parameters += [down, up]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return parameters


@pytest.mark.parametrize("name", TRAINED)
def test_fine_tuning_has_pytorchs_losses(name, tensorite, tmp_path):
    """The texts share each batch, so windows, convolutions and states must all stop at their starts."""
    tiny.save(tmp_path, MODELS[name])
    letters = {letter: index for index, letter in enumerate("Ġabcdefghijklmnopqrstuvwxyz")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    model, file = tiny.load(tmp_path).requires_grad_(False), converted(tensorite, tmp_path)
    architecture = GGUFReader(file).get_field("general.architecture").contents()
    parameters = add_adapter(model, TRAINED[name], architecture, tmp_path / "start.gguf")
    flags = [
        "--steps",
        STEPS,
        "--lr",
        RATE,
        "--warmup",
        0,
        "--schedule",
        "constant",
        "--json",
        "--device",
        "cpu",
        "-t",
        1,
    ]
    files = ["-f", tmp_path / "texts.jsonl", "--lora", tmp_path / "start.gguf", "-o", tmp_path / "trained.gguf"]
    steps = [
        json.loads(line)
        for line in tensorite("finetune", file, *files, *flags, "-c", 96, "--no-shuffle").stdout.splitlines()
    ]

    optimizer, examples = torch.optim.AdamW(parameters, RATE), [torch.tensor(tokenizer.encode(it).ids) for it in TEXTS]
    for step in steps:
        optimizer.zero_grad()
        logits = torch.cat([model(ids[None, :-1], use_cache=False).logits[0] for ids in examples])
        loss = torch.nn.functional.cross_entropy(logits, torch.cat([ids[1:] for ids in examples]))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        print(f"{name}: loss {step['loss']:.5f}, not {loss:.5f}; norm {step['gradient_norm']:.4f}, not {norm:.4f}")
        assert step["loss"] == pytest.approx(loss.item(), rel=BOUND)
        assert step["gradient_norm"] == pytest.approx(norm.item(), rel=10 * BOUND)
    assert len(steps) == STEPS and steps[-1]["loss"] < (1 - 10 * BOUND) * steps[0]["loss"]

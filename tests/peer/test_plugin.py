"""The CPU back end inside stock llama.cpp."""

import os
import re
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from conftest import run

TEXT = Path(__file__).with_name("english.txt")
PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def with_plugin(peer, plugin):
    """Run one of the peer's programs on our device."""
    programs = peer / "build" / "bin"
    return lambda name, *arguments: run(
        programs / f"llama-{name}", "--device", "tensorite-cpu", *arguments, GGML_BACKEND_PATH=plugin
    )


def assert_all_layers_are_ours(log):
    assert set(re.findall(r"layer +\d+ assigned to device ([\w-]+)", log)) == {"tensorite-cpu"}
    assert set(re.findall(r"splits = (\d+)", log)) == {"2"}


# The ops, a pattern that leaves out their largest cases, and how many cases are known to pass.
OP_TESTS = {
    "copies": (
        "ACC,CONCAT,CONT,CPY,DUP,FILL,REPEAT,SET,SET_ROWS,ARGSORT,TOP_K,MEAN,SUM,SUM_ROWS,SCALE,CLAMP",
        r"^(?!.*\d{5})",
        1358,
    ),
    "values": (
        "ABS,ADD,DIV,EXP,GEGLU,GELU,LOG,MUL,NEG,REGLU,RELU,SIGMOID,SILU,SQR,SQRT,SUB,SWIGLU,TANH",
        r"^(?!.*\d{4})",
        656,
    ),
    # Each process that meets a codebook format spends most of a minute on ggml's tables, so the products share one.
    "rows": ("GET_ROWS,L2_NORM,NORM,RMS_NORM,ROPE,SOFT_MAX", r"^(?!.*[=\[,]\d{4}[,\]])(?!.*(m=\d{5}|=iq[123]))", 756),
    "products": ("MUL_MAT,MUL_MAT_ID", r"m=16,|n_mats=4,.*n=(1|17),", 1289),
    "built values": (
        (
            "ADD_ID,ARANGE,ARGMAX,CEIL,COS,COUNT_EQUAL,CUMSUM,DIAG,ELU,EXPM1,FLOOR,GEGLU_ERF,GEGLU_QUICK,GELU_ERF,GELU_QUICK,"
            "GROUP_NORM,HARDSIGMOID,HARDSWISH,LEAKY_RELU,ROUND,SGN,SIN,SOFTPLUS,SOLVE_TRI,STEP,SWIGLU_CLAMP,SWIGLU_OAI,"
            "TIMESTEP_EMBEDDING,TRI,TRUNC,XIELU,DSV4_HC_COMB,DSV4_HC_POST,DSV4_HC_PRE,CROSS_ENTROPY_LOSS,"
            "CROSS_ENTROPY_LOSS_BACK,GET_ROWS_BACK,REPEAT_BACK,RMS_NORM_BACK,SIGMOID_BACK,SILU_BACK,SOFT_MAX_BACK"
        ),
        r"^(?!.*[=\[,]\d{4})",
        516,
    ),
    "images": (
        (
            "COL2IM_1D,CONV_2D,CONV_2D_DW,CONV_3D,CONV_TRANSPOSE_1D,CONV_TRANSPOSE_2D,IM2COL,IM2COL_3D,PAD,PAD_REFLECT_1D,"
            "POOL_1D,POOL_2D,ROLL,UPSCALE"
        ),
        r"^(?!.*[=\[,]\d{3})(?!.*s0=1,s1=.,s2)",
        2107,
    ),
    "recurrences": (
        "GATED_DELTA_NET,GATED_LINEAR_ATTN,RWKV_WKV6,RWKV_WKV7,SSM_CONV,SSM_SCAN",
        r"^(?!.*tokens=\d{3})(?!.*\d{4})",
        63,
    ),
    "others": ("LIGHTNING_INDEXER,OUT_PROD,ROPE_BACK", r"type_K=f16|type_a=q4_0|ef=0.7", 218),
    "attention": ("FLASH_ATTN_EXT", r"hsk=64,.*(kv=113,nb=(1|3|32)|kv=512,nb=3),", 616),
}


@pytest.mark.parametrize(("ops", "cases", "least"), OP_TESTS.values(), ids=OP_TESTS)
def test_a_quick_part_of_ggmls_own_op_tests(ops, cases, least, peer, plugin):
    program = peer / "build" / "bin" / "test-backend-ops"
    output = run(program, "-b", "tensorite-cpu", "-o", ops, "-p", cases, GGML_BACKEND_PATH=plugin).stdout
    # An unsupported case is no failure to that program, so the number that passed has a floor.
    passed, ran = map(int, re.search(r"(\d+)/(\d+) tests passed", output).groups())
    assert passed == ran >= least


def test_the_table_of_ops_is_current_and_the_cpu_takes_95_percent(peer, plugin):
    root, program = Path(__file__).parents[2], peer / "build/bin/test-backend-ops"
    table = run(sys.executable, root / "bench/ops_table.py", program, Path(plugin).parent, "cpu").stdout
    documented = (root / "docs/ops.md").read_text().splitlines()
    assert all(old.startswith(new) for old, new in zip(documented, table.splitlines(), strict=True))
    assert float(re.search(r"\(([\d.]+)%\)", table)[1]) >= 95


@pytest.mark.parametrize(("mix", "chunks"), [("f16", 2), ("q8_0", 32)])
def test_perplexity_is_within_half_a_percent(mix, chunks, llama, with_plugin, smollm2_by_peer, tmp_path, capsys):
    """Rounding activations to 8 bits moves each token's loss by about 0.1, so that mean needs thousands of tokens."""
    licences = [Path("/usr/share/common-licenses", name) for name in ("GPL-3", "Apache-2.0", "GFDL-1.3", "MPL-2.0")]
    (tmp_path / "text").write_text("\n".join(" ".join(path.read_text().split()) for path in licences))
    arguments = ("perplexity", "-m", smollm2_by_peer(mix), "-f", tmp_path / "text", "-c", 512, "--chunks", chunks, "-v")
    ours, theirs = with_plugin(*arguments).stderr, llama(*arguments).stderr
    assert_all_layers_are_ours(ours)
    assert "tensorite-cpu" not in theirs
    ours, theirs = (float(re.search(r"PPL = (\d+\.\d+)", log)[1]) for log in (ours, theirs))
    with capsys.disabled():
        print(f"\n{mix} perplexity: {ours} with the plug-in, {theirs} without")
    assert ours == pytest.approx(theirs, rel=5e-3)


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--flash-attn", "off"],
        # A full context is shifted by rotating the cached keys in place, and the host aborts if a device refuses that.
        ["-c", 256, "-n", 300, "--context-shift", "--ignore-eos", "-ctk", "q8_0", "-ctv", "q8_0"],
        ["-c", 256, "-n", 300, "--context-shift", "--ignore-eos", "--rope-scaling", "yarn", "--rope-scale", 1.1],
    ],
    ids=["plain", "no flash attention", "shifting a quantized cache", "shifting with yarn"],
)
def test_llama_completion_generates_text(options, with_plugin, smollm2_by_peer):
    model = smollm2_by_peer("q8_0")
    done = with_plugin("completion", "-m", model, "-p", PROMPT, "-n", 8, "--temp", 0, "-no-cnv", "-v", *options)
    assert done.stdout.startswith(f"{PROMPT} Paris")
    assert_all_layers_are_ours(done.stderr)
    assert ("context full" in done.stderr) == ("--context-shift" in options)


def test_the_python_package_generates_text(plugin, smollm2_by_peer):
    script = f"""
import ctypes, llama_cpp
ctypes.CDLL(llama_cpp.llama_cpp._lib._name).ggml_backend_load({os.fsencode(plugin)!r})
model = llama_cpp.Llama({str(smollm2_by_peer("q8_0"))!r}, n_gpu_layers=-1, flash_attn=True)
print(model({PROMPT!r}, max_tokens=8, temperature=0)["choices"][0]["text"])
"""
    done = run(sys.executable, "-c", script)
    assert done.stdout.startswith(" Paris")
    assert_all_layers_are_ours(done.stderr)


def test_a_callback_sees_the_inputs_of_products(llama, with_plugin, smollm2_f16, tmp_path):
    """llama-imatrix reads them after each product, by when a fused step would never have stored them."""
    sums = []
    for program, name in [(with_plugin, "ours.gguf"), (llama, "theirs.gguf")]:
        program("imatrix", "-m", smollm2_f16, "-f", TEXT, "-c", 128, "--chunks", 1, "-o", tmp_path / name)
        sums.append({tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(tmp_path / name).tensors})
    ours, theirs = sums
    names = [name for name in theirs if name.endswith(".in_sum2")]
    assert len(names) > 200
    for name in names:
        assert np.linalg.norm(ours[name] - theirs[name]) <= 0.02 * np.linalg.norm(theirs[name]), name


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ('const char *ggml_version(void) { return "0.21.0"; }', "the host has ggml 0.21.0"),
        ("long ggml_tensor_overhead(void) { return 384; }", "tensor size is 352 instead of 336"),
        ('const char *ggml_op_name(int op) { return op ? "ADD" : "NONE"; }', "op 1 is ADD instead of DUP"),
        ('const char *ggml_glu_op_name(int op) { return "SWIGLU"; }', "gated op 0 is SWIGLU instead of REGLU"),
        ("const char *ggml_type_name(int type) { return 0; }", "type 0 is none instead of f32"),
        ("long ggml_type_size(int type) { return 4; }", "block size of f16 is 4 instead of 2"),
        (None, "the program has no shared library ggml-base"),
    ],
)
def test_another_host_is_refused_with_a_message(function, message, peer, plugin, tmp_path):
    """The host is the peer's library behind one that replaces a function, as another version might."""
    script = "import ctypes\n"
    if function:
        (tmp_path / "host.c").write_text(function)
        # Under another soname, so that the plug-in finds the stand-in first.
        real = (peer / "build" / "bin" / "libggml-base.so.1").read_bytes()
        (tmp_path / "libggml-real.so.1").write_bytes(real.replace(b"libggml-base.so.1\0", b"libggml-real.so.1\0"))
        linker = f"-Wl,-soname,libggml-base.so.1,--no-as-needed,-rpath,{tmp_path}"
        run(
            "cc",
            "-shared",
            "-fPIC",
            linker,
            tmp_path / "host.c",
            tmp_path / "libggml-real.so.1",
            "-o",
            tmp_path / "host",
        )
        script += f"ctypes.CDLL({str(tmp_path / 'host')!r})\n"
    script += f"plugin = ctypes.CDLL({str(plugin)!r})\nprint(plugin.ggml_backend_score(), plugin.ggml_backend_init())"
    done = run(sys.executable, "-c", script)
    assert done.stdout.split() == ["0", "0"]
    assert "this plug-in needs ggml 1.0.x, and " in done.stderr and message in done.stderr

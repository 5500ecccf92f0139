"""llama.cpp's vocabulary tests, and each pre-tokenizer that it names."""

import itertools
import json
import random
import re
import unicodedata
from pathlib import Path

import gguf
import llama_cpp
import pytest
import tokenizers
from test_text import LLAMA_CPP, WORDS, varied_text

PUBLISHED = ["bert-bge", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe"]
PUBLISHED += ["llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"]
SEPARATOR = "\n__ggml_vocab_test__\n"

# These rewrite the text for a model that does not run here.
REFUSED = {"mmbert", "nemotron-3.5-embed", "soprano", "whitespace"}
# These merge characters and not bytes, as Gemma 4 does.
OF_CHARACTERS = {"gemma4", "granite-embed-multi-311m", "sarvam-moe", "domyn-small"}
# llama.cpp's engine does not run the patterns that it states for these: it takes any letter for upper case, or any
# white space or digit for ASCII, or skips a look-ahead. The Tokenizers library runs them instead.
MISREAD = {"flint": "FLINT", "youtu": "YOUTU", "tiny_aya": "TINY_AYA", "cohere2moe": "TINY_AYA"}
MISREAD |= {"deepseek-coder": "DEEPSEEK_CODER", "deepseek-llm": "DEEPSEEK_LLM", "superbpe": "SUPERBPE"}
# For these it has code in place of patterns, which is right only for words that stand apart.
APPROXIMATED = {"afmoe", "kimi-k2"}


def test_no_published_test_is_left_out(peer):
    found = (peer / LLAMA_CPP / "models").glob("ggml-vocab-*.gguf.out")
    assert sorted(path.name.removeprefix("ggml-vocab-").split(".")[0] for path in found) == PUBLISHED


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_ids(tensorite, peer, tmp_path, name):
    model = peer / LLAMA_CPP / "models" / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{model}.inp").read_bytes().decode()
    texts = texts.removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{model}.out").read_text().splitlines()
    assert len(texts) == len(lines) > 40
    # One run takes all the texts, with the start token before each.
    theirs = llama_cpp.Llama(str(model), vocab_only=True, verbose=False)
    start = theirs.token_bos()
    spelling = theirs.detokenize([start], special=True)
    (tmp_path / "text").write_bytes(b"".join(spelling + text.encode() for text in texts))
    ours = json.loads(tensorite("tokenize", model, "-f", tmp_path / "text", "--special").stdout)
    expected = [[*map(int, line.split())] for line in lines]
    for at, text in enumerate(texts):
        # Qwen's own tokenizer composes letters and their accents first, and llama.cpp does not.
        if name.startswith("qwen") and (composed := unicodedata.normalize("NFC", text)) != text:
            expected[at] = theirs.tokenize(composed.encode(), add_bos=False)
    assert ours == [token for ids in expected for token in [start, *ids]]


def write_telling_vocabulary(path, pre, text):
    """Any two neighbours in the text merge, in a random order, so that the ids show where words were cut."""
    if pre in OF_CHARACTERS:
        letters, alphabet = text.replace(" ", "▁"), sorted(set(text.replace(" ", "▁")))
    else:
        spelling = gguf.vocab.bytes_to_unicode()
        letters, alphabet = [spelling[byte] for byte in text.encode()], list(spelling.values())
    pairs = sorted(set(itertools.pairwise(letters)))
    if pre in OF_CHARACTERS:
        # llama.cpp cuts at line ends, where these models have no merges.
        pairs = [pair for pair in pairs if "\n" not in pair]
    random.Random(0).shuffle(pairs)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    # No merge makes the last one, so it shows whether a word is looked up whole.
    writer.add_token_list(tokens := [*alphabet, *map("".join, pairs), "Ġfox"])
    writer.add_token_merges([" ".join(pair) for pair in pairs])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tokenizers.models.BPE({token: at for at, token in enumerate(tokens)}, pairs, ignore_merges=pre == "youtu")


def by_stated_patterns(source, kind, model, text):
    block = re.search(rf"case LLAMA_VOCAB_PRE_TYPE_{kind}:\s+regex_exprs = {{(.*?)\n\s+}};", source, re.DOTALL)[1]
    patterns = [json.loads(line) for line in re.findall(r'^\s+(".*"),$', block, re.MULTILINE)]
    steps, own = tokenizers.pre_tokenizers, tokenizers.Tokenizer(model)
    splits = [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    own.pre_tokenizer = steps.Sequence([*splits, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    return own.encode(text).ids


def test_every_pre_tokenizer_cuts_as_the_peers_does(tensorite, peer, tmp_path):
    source = (peer / LLAMA_CPP / "src/llama-vocab.cpp").read_text()
    names = set(re.findall(r'tokenizer_pre == "([^"]+)"', source))
    assert len(names) > 90 and REFUSED < names
    varied = varied_text(4, ("camelCaseURL", "a.b", "`", "IMGIMGABZ", "（全角）", "ไทย", "ქართ", ".\n/"))[:6000]
    # llama.cpp knows the case of ASCII letters only, so the others stand apart.
    varied = re.sub("Привет|мир|ქართ", r" \g<0> ", varied)
    model, wrong = tmp_path / "model.gguf", []
    for name in sorted(names - REFUSED):
        text = WORDS.replace("हिन्दी", "") if name in APPROXIMATED else varied
        (tmp_path / "text").write_bytes(text.encode())
        merges = write_telling_vocabulary(model, name, text)
        if name in MISREAD:
            theirs = by_stated_patterns(source, MISREAD[name], merges, text)
        else:
            theirs = llama_cpp.Llama(str(model), vocab_only=True, verbose=False).tokenize(text.encode(), add_bos=False)
        if json.loads(tensorite("tokenize", model, "-f", tmp_path / "text").stdout) != theirs:
            wrong.append(name)
    assert not wrong

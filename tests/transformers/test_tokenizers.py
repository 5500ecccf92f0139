"""Tokenizers against the Tokenizers library, SentencePiece and Transformers: the same ids and text, or a refusal.

`PIPELINES` sets how many random pipelines are tried.
"""

import io
import json
import os
import resource
import subprocess
from random import Random

import gguf
import pipelines
import pytest
import sentencepiece
import transformers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

ORIGINAL = "tokenizer.huggingface.json"
# SentencePiece and the Tokenizers library respell these differently, from the same table.
MARKED = "\xa0\u200d Vie\u0323\u0302t \uff8a\uff9f \u1112\u1161\u11ab"
CORPUS = [pipelines.text(Random(seed), 12).replace("\0", "") for seed in range(200)]


@pytest.fixture
def tokenize(tensorite, tmp_path):
    def run(model, given, *flags):
        (tmp_path / "input").write_bytes((json.dumps(given) if "--decode" in flags else given).encode())
        return json.loads(tensorite("tokenize", model, "-f", tmp_path / "input", *flags).stdout)

    return run


@pytest.fixture
def convert(tensorite, tmp_path):
    """Puts a model beside the tokenizer's files in `tmp_path`. Gives the GGUF file, or the words of a refusal."""

    def run(rows, model_type="llama", *, may_refuse=False, **files):
        pipelines.save_model(tmp_path, rows, model_type)
        for name, contents in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(contents))
        done = tensorite("convert", tmp_path, tmp_path / "model.gguf", "--type", "f32", may_refuse=may_refuse)
        return done.stderr if done.returncode else tmp_path / "model.gguf"

    return run


def answer(function, *arguments, **options):
    """The library's answer, or nothing where it panics, as it does on some of its own pipelines."""
    try:
        return function(*arguments, **options)
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        return None


@pytest.mark.parametrize("seed", range(int(os.environ.get("PIPELINES", "100"))))
def test_random_pipelines(tokenize, convert, tmp_path, seed):
    random = Random(seed)
    while not (made := answer(pipelines.tokenizer, random)):
        pass
    file = tmp_path / "tokenizer.json"
    made.save(str(file))
    theirs, plain = Tokenizer.from_file(str(file)), Tokenizer.from_file(str(file))
    plain.encode_special_tokens = True
    controls = {at for at, token in theirs.get_added_tokens_decoder().items() if token.special}
    framed = theirs.post_process(Tokenizer(models.WordLevel({"x": 10**6}, "x")).encode("x")).ids
    before = framed[: framed.index(10**6)]

    converted = convert(theirs.get_vocab_size() + 3, may_refuse=len(before) > 1)
    assert not isinstance(converted, str) or "start tokens" in converted
    for model in [file] if isinstance(converted, str) else [converted, converted, file]:
        text = pipelines.text(random, 120)
        # We would not repeat a start token that the text has.
        prompt = answer(theirs.encode, text, add_special_tokens=False)
        if prompt and prompt.ids[:1] != before[:1]:
            assert tokenize(model, text, "--special") == before + prompt.ids, repr(text)
            # The library fails to skip a control token that a normalizer respells.
            decoded = theirs.decode([token for token in prompt.ids if token not in controls])
            assert tokenize(model, before + prompt.ids, "--decode") == decoded, repr(text)
        if wanted := answer(plain.encode, text, add_special_tokens=False):
            assert tokenize(model, text) == wanted.ids, repr(text)


def train(folder, **options):
    model = io.BytesIO()
    usual = {"model_type": "bpe", "vocab_size": 480, "byte_fallback": True, "hard_vocab_limit": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, minloglevel=2, num_threads=1, **usual | options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


LLAMA2 = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}


@pytest.mark.parametrize(
    "options",
    [
        {},
        LLAMA2,
        {"normalization_rule_name": "identity"},
        {"normalization_rule_name": "nfkc_cf", "add_dummy_prefix": False},
        LLAMA2 | {"allow_whitespace_only_pieces": True, "split_by_whitespace": False},
        LLAMA2 | {"user_defined_symbols": ["<tool>", "at", "▁▁", "[x]"], "control_symbols": ["<mask>"]},
        {"normalization_rule_name": "nfkc_cf", "user_defined_symbols": ["THE", "TH", "The\xa0", "½"]},
        {"byte_fallback": False, "character_coverage": 0.98, "bos_id": -1},
    ],
    ids=str,
)
def test_sentencepiece_alone(tokenize, convert, tmp_path, options):
    theirs = train(tmp_path, **options)
    model = convert(theirs.vocab_size())
    for text in ["  a   b ", " ", MARKED, *(pipelines.text(Random(seed), 200) for seed in range(3))]:
        ids = theirs.encode(text)
        assert tokenize(model, text) == ids, repr(text)
        known = [token for token in ids if not theirs.is_unknown(token)]
        assert tokenize(model, known, "--decode") == theirs.decode(known), repr(text)
    assert tokenize(model, "a", "--special") == theirs.encode("a", add_bos=theirs.bos_id() >= 0)


@pytest.mark.parametrize("rule", ["nmt_nfkc", "nfkc_cf"])
def test_a_precompiled_table_is_read_as_the_library_reads_it(tokenize, tmp_path, rule):
    model = ModelProto.FromString(train(tmp_path, normalization_rule_name=rule).serialized_model_proto())
    theirs = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    theirs.normalizer = normalizers.Precompiled(model.normalizer_spec.precompiled_charsmap)
    theirs.save(str(tmp_path / "tokenizer.json"))
    letters = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x10000)]))
    for text in [MARKED, letters, pipelines.text(Random(0), 2000)]:
        assert tokenize(tmp_path / "tokenizer.json", text) == theirs.encode(text).ids


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"treat_whitespace_as_suffix": True}, "treat_whitespace_as_suffix"), ({"model_type": "unigram"}, "BPE")],
)
def test_sentencepiece_that_cannot_be_followed_is_refused(convert, tmp_path, options, cause):
    assert cause in convert(train(tmp_path, **options).vocab_size(), may_refuse=True)


def save_llama2(folder, layout):
    """Llama 2's kind of tokenizer in one of its three layouts. Gives the number of its pieces."""
    count = train(folder, **LLAMA2).vocab_size()
    if layout != "model":
        made = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True).backend_tokenizer
        if layout == "older json":
            made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
            made.pre_tokenizer = None
        made.save(str(folder / "tokenizer.json"))
    return count


def assert_as_in_transformers(tokenize, model, texts):
    theirs = transformers.AutoTokenizer.from_pretrained(model.parent)
    for text in texts:
        ids = theirs.encode(text)
        assert tokenize(model, text, "--special") == ids, repr(text)
        assert tokenize(model, ids, "--decode") == theirs.decode(ids, skip_special_tokens=True), repr(text)


@pytest.mark.parametrize("layout", ["model", "json", "older json"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("llama", {"legacy": False}),
        ("llama", {"legacy": True}),
        ("llama", {"add_prefix_space": False}),
        ("mistral", {"legacy": False}),
        ("mistral", {"legacy": True}),
    ],
    ids=str,
)
def test_the_space_after_an_added_token(tokenize, convert, tmp_path, layout, model_type, settings):
    count = save_llama2(tmp_path, layout)
    added = {count: {"content": "<tool>", "normalized": False, "special": False}}
    usual = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "added_tokens_decoder": added}
    model = convert(count + 1, model_type, tokenizer_config=usual | settings)
    assert_as_in_transformers(tokenize, model, ["the<tool>cat", "<tool>a</s>the  cat"])


def save_bytes(folder, start=None):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({token: at for at, token in enumerate([*alphabet, "ab"])}, [("a", "b")]))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.add_special_tokens(["<s>", "<|endoftext|>"])
    if start:
        made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 257)])
    made.save(str(folder / "tokenizer.json"))


STRIPPING = {"content": "<tool>", "lstrip": True, "rstrip": True, "normalized": False, "special": False}


@pytest.mark.parametrize("start", [True, False])
@pytest.mark.parametrize(
    "files",
    [
        {},
        {"tokenizer_config": {"bos_token": "<s>", "add_bos_token": False}},
        {"tokenizer_config": {"bos_token": "<|endoftext|>", "add_bos_token": True}},
        {"tokenizer_config": {"added_tokens_decoder": {259: STRIPPING}}},
        {"tokenizer_config": {"added_tokens_decoder": {257: STRIPPING | {"content": "<s>", "special": True}}}},
        {"tokenizer_config": {"pad_token": "[x]", "image_token": "<mask>", "additional_special_tokens": ["<tool>"]}},
        {"tokenizer_config": {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}},
        {"special_tokens_map": {"eos_token": STRIPPING}},
        {"added_tokens": {"<tool>": 259, "[x]": 260}},
    ],
    ids=str,
)
def test_the_files_beside_tokenizer_json(tokenize, convert, tmp_path, start, files):
    save_bytes(tmp_path, start)
    assert_as_in_transformers(tokenize, convert(264, **files), ["ab <tool>\n\nb <s> c[x]<mask> <|endoftext|>"])


@pytest.mark.parametrize("has_json", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"do_lower_case": False},
        {"do_lower_case": False, "strip_accents": True},
        {"strip_accents": False, "tokenize_chinese_chars": False},
        {"cls_token": "cat", "mask_token": STRIPPING | {"__type": "AddedToken"}},
    ],
    ids=str,
)
def test_berts_settings(tensorite, tokenize, tmp_path, has_json, settings):
    pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "<tool>",
        "cat",
        "##s",
        "The",
        "the",
        "é",
        "e",
        "你",
        "##好",
        ".",
    ]
    (tmp_path / "vocab.txt").write_text("\n".join(pieces), encoding="utf-8")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=16, **sizes)).save_pretrained(tmp_path)
    if has_json:
        transformers.BertTokenizer.from_pretrained(tmp_path).backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tensorite("convert", tmp_path, model := tmp_path / "model.gguf", "--type", "f32")
    theirs, text = transformers.AutoTokenizer.from_pretrained(tmp_path), "The thes é <tool> 你好 [SEP]."
    assert tokenize(model, text, "--special") == theirs.encode(text)[:-1]


def test_the_original_is_stored_only_where_the_keys_fall_short(convert, tmp_path):
    save_bytes(tmp_path)
    ends = {"bos_token": "<s>", "eos_token": "<|endoftext|>"}
    assert ORIGINAL not in gguf.GGUFReader(convert(264, tokenizer_config=ends)).fields
    model = convert(264, tokenizer_config=ends | {"added_tokens_decoder": {259: STRIPPING}})
    assert Tokenizer.from_str(gguf.GGUFReader(model).fields[ORIGINAL].contents()).encode("a <tool> ").ids == [64, 259]


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_five_megabytes_without_a_break_fit_in_little_memory(convert, tmp_path, kind):
    save_bytes(tmp_path) if kind == "bytes" else train(tmp_path, **LLAMA2)
    (tmp_path / "input").write_text("你" * (5_000_000 // 3), encoding="utf-8")
    command = [os.environ["TENSORITE"], "tokenize", convert(512), "-f", tmp_path / "input"]

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (160 << 20, 160 << 20))

    done = subprocess.run(command, capture_output=True, check=True, preexec_fn=cap)
    assert len(json.loads(done.stdout)) >= 5_000_000 // 3

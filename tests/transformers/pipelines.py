"""Random tokenizers of the Tokenizers library, texts that strain them, and a tiny model to put beside them.

The library's trainers are not repeatable, so vocabularies are drawn here from the words that a pipeline makes.
"""

import json
import math
from pathlib import Path
from random import Random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

WORDS = """
the The THE cat cats isn't I'M a ab abc do not naïve e\u0301 ﬁ Ａ ½ İ ΟΔΟΣ ß 你好 한국 हिन्दी 🦙 1 42 12345 ٣ . , ! ?! - _ ' ## ▁
<s> </s> <tool> <mask> [x] </w> \x00 \x1c \u200b \u200d \ufffd
""".replace("\n", " ").split(" ")
SPACES = [" ", " ", " ", " ", "", "", "  ", "     ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "\u0085"]
MARKERS = ["<tool>", "<mask>", "[x]"]
ADDED = [*MARKERS, "cat", "The", "ab", "42", "  ", "\n", "é", "a a", "▁"]
BEHAVIOURS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
PATTERNS = [
    r"\s+",
    r" {2,}",
    r"\d{1,3}",
    r"\w+",
    r"\p{P}",
    r"[^\w\s]\W?",
    r"\B.\Z|[{-~]|\<",
    r"^ +",
    r"\s$",
    r"(?i:the)|'\w",
    r"\bcat\b",
    r"(?<=a)b",
    r"\d(?=(\d{3})+\b)",
    r"[^\r\n\p{L}\p{N}]?+\p{L}+",
    r" ?\p{L}+|\s+(?!\S)|\s+",
]


def text(random: Random, words: int) -> str:
    return "".join(random.choice(SPACES) + random.choice(WORDS) for _ in range(words)) + random.choice(SPACES)


def flag(random: Random, share: float = 0.5) -> bool:
    return random.random() < share


def pattern(random: Random) -> str | Regex:
    return Regex(random.choice(PATTERNS)) if flag(random, 0.7) else random.choice([" ", "a", "ab", "\n", "."])


def scheme(random: Random) -> str:
    return random.choice(["always", "first", "never"])


def normalizer(random: Random) -> normalizers.Normalizer:
    n = normalizers
    plain = [n.NFC(), n.NFD(), n.NFKC(), n.NFKD(), n.Lowercase(), n.StripAccents(), n.Nmt(), n.Replace(" ", "▁")]
    bert = n.BertNormalizer(flag(random), flag(random), random.choice([None, True, False]), flag(random))
    replacements = [n.Replace(pattern(random), random.choice(["", " ", "▁", "xy"])) for _ in range(2)]
    return random.choice([*plain, *replacements, bert, n.Strip(flag(random), flag(random)), n.Prepend("▁")])


def split(random: Random) -> pre_tokenizers.PreTokenizer:
    p = pre_tokenizers
    plain = [p.BertPreTokenizer(), p.Whitespace(), p.WhitespaceSplit(), p.CharDelimiterSplit("a"), p.FixedLength(4)]
    # Only splits get a pattern that may match nothing: the library garbles a text in which it replaces one.
    patterns = [*(pattern(random) for _ in range(4)), Regex(random.choice(["a*", "^ *", "$"]))]
    splits = [p.Split(sought, random.choice(BEHAVIOURS), flag(random, 0.2)) for sought in patterns]
    spaces = [p.Metaspace(prepend_scheme=scheme(random), split=flag(random)) for _ in range(3)]
    return random.choice([*plain, *splits, *spaces, p.Digits(flag(random)), p.Punctuation(random.choice(BEHAVIOURS))])


def decoder(random: Random) -> decoders.Decoder | None:
    d = decoders
    llama = [d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", random.randrange(3), 0)]
    single = [d.Metaspace(prepend_scheme=scheme(random)), d.WordPiece(cleanup=flag(random)), d.BPEDecoder("</w>")]
    return random.choice([None, *single, d.Sequence(llama), d.Sequence([step for step in llama if flag(random)])])


def model(random: Random, words: list[str], alphabet: list[str]) -> models.Model:
    """It lacks some letters, unless they are of `alphabet`."""
    letters = sorted({*alphabet, *(letter for letter in sorted(set("".join(words))) if flag(random, 0.9))})
    falls_back = flag(random) and not alphabet
    first = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256) if falls_back)]
    parts = [word[random.randrange(len(word)) :][: random.randint(2, 5)] for word in words]

    def numbered(tokens: list[str]) -> dict[str, int]:
        return {token: at for at, token in enumerate(dict.fromkeys(first + tokens))}

    match random.choice(["BPE", "BPE", "BPE", "Unigram", "WordPiece", "WordLevel"]):
        case "Unigram":
            pieces = [(piece, -random.randrange(1, 64) / 8) for piece in numbered(letters + parts)]
            return models.Unigram(pieces, 0, falls_back)
        case "WordPiece":
            pieces = [mark + piece for piece in letters + parts for mark in ("", "##")]
            return models.WordPiece(
                numbered(pieces), unk_token="<unk>", max_input_chars_per_word=random.choice([6, 100])
            )
        case "WordLevel":
            return models.WordLevel(numbered(words), "<unk>")
    prefix, suffix = ("", "") if alphabet or falls_back else random.choice([("", ""), ("##", ""), ("", "</w>")])
    tokens = [start + letter + end for letter in letters for start in ("", prefix) for end in ("", suffix)]
    spelt = [[prefix * (at > 0) + c + suffix * (at == len(word) - 1) for at, c in enumerate(word)] for word in words]
    merges = []
    for word in random.choices(spelt, k=300) if spelt else []:
        at = random.randrange(len(word))
        if len(pair := tuple(word[at : at + 2])) == 2 and all(half in tokens for half in pair):
            word[at : at + 2] = [pair[0] + pair[1].removeprefix(prefix)]
            tokens.append(word[at])
            merges.append(pair)
    options = {"continuing_subword_prefix": prefix, "end_of_word_suffix": suffix, "byte_fallback": falls_back}
    options |= {"fuse_unk": flag(random), "ignore_merges": flag(random)}
    options |= {"unk_token": "<unk>"} if flag(random, 0.7) else {}
    return models.BPE(numbered(tokens + parts[:9]), list(dict.fromkeys(merges)), **options)


def tokenizer(random: Random) -> Tokenizer:
    is_bytes = flag(random, 0.4)
    steps = normalizers.Sequence([normalizer(random) for _ in range(random.randrange(4))])
    splits = [split(random) for _ in range(random.randrange(3))]
    splits += [pre_tokenizers.ByteLevel(add_prefix_space=flag(random), use_regex=flag(random))] * is_bytes
    splits = pre_tokenizers.Sequence(splits)
    words = [
        word for _ in range(30) for word, _ in splits.pre_tokenize_str(steps.normalize_str(text(random, 4))) if word
    ]
    # The library would let these spell a control token in plain text. We never do.
    words = [word for word in words if not any(control in word for control in ["<s>", "</s>", *MARKERS])]
    made = Tokenizer(model(random, words, pre_tokenizers.ByteLevel.alphabet() * is_bytes))
    made.normalizer, made.pre_tokenizer = steps, splits
    made.decoder = decoders.ByteLevel() if is_bytes else decoder(random)

    made.add_special_tokens(["<s>", "</s>"])
    # Of two that are normalized alike, the library takes either, by chance.
    for content in {steps.normalize_str(it): it for it in random.sample(ADDED, random.randrange(5))}.values():
        options = {name: flag(random, 0.35) for name in ["single_word", "lstrip", "rstrip", "normalized"]}
        made.add_tokens([AddedToken(content, special=content in MARKERS and flag(random), **options)])
    start, end = [(token, made.token_to_id(token)) for token in ["<s>", "</s>"]]
    single = random.choice(["<s> $A", "<s> $A", "$A </s>", "<s> $A </s>", "</s> $A", "<s> </s> $A"])
    template = processors.TemplateProcessing(single=single, special_tokens=[start, end])
    both = processors.Sequence([processors.ByteLevel(), template])
    marks = [processors.BertProcessing(end, start), processors.RobertaProcessing(end, start)]
    made.post_processor = random.choice([None, processors.ByteLevel(), template, template, both, *marks])
    return made


def save_model(folder: Path, rows: int, model_type: str = "llama") -> None:
    """A decoder of zeros, whose embedding has this many rows."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {"model_type": model_type, "vocab_size": rows, "num_key_value_heads": 1, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config | sizes | {"max_position_embeddings": 64}))
    matrices = [f"self_attn.{name}" for name in "qkvo"] + [f"mlp.{name}" for name in ["gate", "up", "down"]]
    shapes = {f"layers.0.{name}_proj": (32, 32) for name in matrices} | {"embed_tokens": (rows, 32)}
    shapes |= dict.fromkeys(["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"], (32,))
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[f"model.{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(end))

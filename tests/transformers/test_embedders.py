"""Vectors from a decoder, against Transformers' last hidden states, pooled as Sentence Transformers pools them."""

import json

import pytest
import tiny
import torch
import transformers
from test_encoders import LINES, assert_near, edit, tokenizer_of
from tiny import BOUND, MODELS

POOLINGS = {"lasttoken": lambda states: states[-1], "mean": lambda states: states.mean(0)}


def add_pipeline(folder, mode):
    """This tokenizer puts a mark at each end of a text."""
    tokenizer_of("roberta").save_pretrained(folder)
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    edit(folder / "1_Pooling/config.json", {"pooling_mode": mode})


@torch.no_grad()
def their_vectors(model, mode, limit=None, width=None):
    inputs = [tokenizer_of("roberta")(line, truncation=bool(limit), max_length=limit).input_ids for line in LINES]
    states = [model.base_model(torch.tensor([tokens]), use_cache=False)[0][0] for tokens in inputs]
    return torch.nn.functional.normalize(torch.stack([POOLINGS[mode](one)[:width] for one in states])).numpy()


@pytest.mark.parametrize("name", MODELS)
def test_every_family_gives_the_vectors_of_its_last_hidden_states(name, convert, embed, tmp_path):
    tiny.save(tmp_path, MODELS[name])
    model = tiny.load(tmp_path)
    for mode in POOLINGS:
        add_pipeline(tmp_path, mode)
        assert_near(embed(convert(tmp_path), LINES), their_vectors(model, mode), BOUND)


def test_a_model_without_its_head_embeds_with_its_own_cuts_and_does_not_run(tensorite, convert, embed, tmp_path):
    config = MODELS["mistral"] | {"architectures": ["MistralModel"], "tie_word_embeddings": False}
    tiny.save(tmp_path, config, transformers.AutoModel)
    add_pipeline(tmp_path, "lasttoken")
    edit(tmp_path / "sentence_bert_config.json", {"max_seq_length": 9})
    edit(tmp_path / "config_sentence_transformers.json", {"truncate_dim": 24})
    model, expected = convert(tmp_path), their_vectors(tiny.load(tmp_path, transformers.AutoModel), "lasttoken", 9, 24)
    assert_near(embed(model, LINES), expected, BOUND)
    assert "without its output matrix" in tensorite("run", model, "-p", "w5", may_refuse=True).stderr


def test_a_pooling_that_nobody_chose_is_named(tensorite, convert, tmp_path):
    def is_named(*flags):
        done = tensorite("embed", convert(tmp_path), "-f", "-", "-o", tmp_path / "out.npy", *flags, stdin="w5")
        return "the last token's vector is used" in done.stderr

    tiny.save(tmp_path, MODELS["llama"])
    tokenizer_of("roberta").save_pretrained(tmp_path)
    assert is_named() and not is_named("--pooling", "last")
    add_pipeline(tmp_path, "lasttoken")
    assert not is_named()


def test_an_empty_line_with_no_mark_is_refused_by_its_number(tensorite, convert, tmp_path):
    tiny.save(tmp_path, MODELS["llama"])
    transformers.GPT2Tokenizer({"w": 0, "5": 1, "w5": 2}, [("w", "5")]).save_pretrained(tmp_path)
    output = tmp_path / "out.npy"
    done = tensorite("embed", convert(tmp_path), "-f", "-", "-o", output, stdin="w5\n\nw", may_refuse=True)
    assert "line 2 is empty" in done.stderr and not output.exists()

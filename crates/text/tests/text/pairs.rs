//! Two texts as one sequence.

use crate::{START, sentence_piece, tokenizer, with};
use serde_json::{Value, json};
use tensorite_text::Tokenizer;

fn from_json(post_processor: Value) -> Tokenizer {
    let model = json!({"vocab": {"a": 0, "b": 1, "[": 2, "]": 3}, "merges": []});
    Tokenizer::from_json(json!({"model": model, "post_processor": post_processor}).to_string()).unwrap()
}

fn marks(kind: &str) -> Tokenizer {
    from_json(json!({"type": kind, "cls": ["[", 2], "sep": ["]", 3]}))
}

#[test]
fn each_kind_of_model_has_its_marks_and_types() {
    let bert = marks("BertProcessing").encode_pair("aa", "b", 9).unwrap();
    assert_eq!((bert.tokens, bert.types), (vec![2, 0, 0, 3, 1, 3], vec![0, 0, 0, 0, 1, 1]));
    let roberta = marks("RobertaProcessing").encode_pair("a", "", 9).unwrap();
    assert_eq!((roberta.tokens, roberta.types), (vec![2, 0, 3, 3, 3], vec![0; 5]));

    let keys = with(with(sentence_piece(&[("a", 0.0)]), "model", "t5"), "add_bos_token", true);
    let tokens = |keys| tokenizer(keys).encode_pair("a", "a", 9).unwrap().tokens;
    assert_eq!(tokens(&keys), [START, 260, 1, 1, 260, 1]);
    assert_eq!(tokens(&with(keys.clone(), "add_sep_token", false)), [START, 260, 1, 260, 1]);
}

#[test]
fn the_longer_text_is_cut_first() {
    let tokenizer = marks("BertProcessing");
    let dropped = |first, second| {
        let pair = tokenizer.encode_pair(&"a".repeat(first), &"b".repeat(second), 10).unwrap();
        assert_eq!(pair.tokens.len(), 10.min(first + second + 3));
        pair.dropped
    };
    let found = [(2, 5), (2, 9), (9, 0), (6, 5), (5, 6), (5, 5)].map(|(first, second)| dropped(first, second));
    assert_eq!(found, [[0, 0], [0, 4], [2, 0], [2, 2], [2, 2], [2, 1]]);
    assert!(tokenizer.encode_pair("a", "b", 4).unwrap_err().to_string().contains("no room for two texts"));
}

#[test]
fn a_faulty_template_for_pairs_spoils_only_them() {
    let text = json!([{"Sequence": {"id": "A", "type_id": 0}}]);
    let tokenizer =
        from_json(json!({"type": "TemplateProcessing", "single": text, "pair": text, "special_tokens": {}}));
    assert_eq!(tokenizer.encode_sequence("ab", 9).unwrap().tokens, [0, 1]);
    assert!(tokenizer.encode_pair("a", "b", 9).unwrap_err().to_string().contains("$B once"));
}

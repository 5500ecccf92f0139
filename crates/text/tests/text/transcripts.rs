use crate::*;
use std::cell::Cell;
use tensorite_text::{Chat, ChatTemplate, Message};

fn plain() -> Tokenizer {
    tokenizer(&byte_level("gpt-2", &[]))
}

/// ChatML, with this expression for what a message says.
fn template(content: &str) -> ChatTemplate {
    let source = format!(
        "{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}:{{{{ {content} }}}}<|im_end|>;{{% endfor %}}\
         {{% if add_generation_prompt %}}<|im_start|>assistant:{{% endif %}}"
    );
    ChatTemplate::new(&source).unwrap()
}

fn exchanges(count: usize) -> Vec<Message> {
    let exchange = |at: usize| [Message::user(format!("{at}?")), Message::assistant(format!("a{at}"))];
    [Message::system("s")].into_iter().chain((0..count).flat_map(exchange)).collect()
}

#[test]
fn transcripts_mark_the_replies_with_their_ends() {
    let tokenizer = plain();
    let chat = [
        ("system", "s"),
        ("user", "a"),
        ("assistant", "1<|im_end|>"),
        ("user", "b"),
        ("assistant", "2"),
        ("user", "c"),
    ];
    let chat = chat.map(|(role, content)| Message::new(role, content));
    let replies = |content: &str, messages: &[Message]| {
        let template = template(content);
        let transcripts = template.transcripts(&tokenizer, messages).unwrap();
        if let Some(last) = transcripts.last() {
            let prompt = template.encode(&tokenizer, &messages[..4]).unwrap();
            assert_eq!(last.tokens[..last.replies.last().unwrap().start], prompt);
        }
        Vec::from_iter(
            transcripts.into_iter().map(|it| Vec::from_iter(it.replies.into_iter().map(|at| it.tokens[at].to_vec()))),
        )
    };
    let [first, second] = ["1<|im_end|>", "2"].map(|text| [tokenizer.encode(text).unwrap(), vec![IM_END]].concat());
    assert_eq!(replies("m.content", &chat), [[first.clone(), second.clone()]]);
    // The system message moves to the last turn if that is the user's, so only a prompt has it.
    let moved = "(messages[0].content if loop.last and m.role == 'user' else '') ~ m.content";
    assert_eq!(replies(moved, &chat), [[first.clone()], [second.clone()]]);
    assert_eq!(replies("m.content if loop.last or m.role != 'assistant' else '-'", &chat), [[first], [second]]);
    assert!(replies("m.content", &chat[..2]).is_empty());

    let error = ChatTemplate::new("{{ messages[0].content }}").unwrap().transcripts(&tokenizer, &chat).unwrap_err();
    assert!(error.to_string().contains("leaves out message 5"), "{error}");
}

#[test]
fn reasoning_is_part_of_a_reply_even_if_it_ends_as_a_turn_does() {
    let tokenizer = plain();
    let chat = r#"{"messages": [{"role": "user", "content": "?"},
        {"role": "assistant", "content": "4", "reasoning_content": "why"}]}"#;
    let template = template("(m.reasoning_content + '<|im_end|>' if m.reasoning_content) ~ m.content");
    let all = template.transcripts_of_chat(&tokenizer, &Chat::from_json(chat).unwrap(), |_| Ok(())).unwrap();
    let expected = tokenizer.encode_prompt("why<|im_end|>4<|im_end|>").unwrap();
    assert_eq!(all[0].tokens[all[0].replies[0].clone()], expected);
}

#[test]
fn each_reply_of_a_long_chat_follows_its_own_prompt() {
    let (tokenizer, chat) = (plain(), exchanges(20));
    for (content, count) in [
        ("m.content", 1),
        ("loop.index ~ m.content", 1),
        ("m.content if messages[1].content == '0?' else raise_exception('no start')", 1),
        ("m.content if loop.last or m.content != 'a7' else '-'", 2),
        ("m.content ~ ('!' if loop.first and loop.length > 21)", 2),
        ("m.content if loop.revindex < 12 or m.role != 'assistant' else '-'", 15),
        ("m.content if loop.last or m.role != 'assistant' else '-'", 20),
    ] {
        let template = template(content);
        let transcripts = template.transcripts(&tokenizer, &chat).unwrap();
        let replies = Vec::from_iter(transcripts.iter().flat_map(|it| it.replies.iter().map(move |at| (it, at))));
        assert_eq!((transcripts.len(), replies.len()), (count, 20), "{content}");
        for (number, (transcript, reply)) in replies.into_iter().enumerate() {
            let prompt = template.encode(&tokenizer, &chat[..2 * number + 2]).unwrap();
            assert_eq!(transcript.tokens[..reply.start], prompt, "{content}: {number}");
            assert!(tokenizer.decode(&transcript.tokens[reply.clone()]).ends_with(&format!("a{number}")));
            assert_eq!(transcript.tokens[reply.end - 1], IM_END);
        }
    }
}

#[test]
fn a_long_chat_is_not_laid_out_again_for_each_reply() {
    let (tokenizer, chat, layouts) = (plain(), Chat::from(&exchanges(2400)[..]), Cell::new(0));
    let count = |_| {
        layouts.update(|count| count + 1);
        Ok(())
    };
    let transcripts = template("m.content").transcripts_of_chat(&tokenizer, &chat, count).unwrap();
    assert_eq!((layouts.get(), transcripts[0].replies.len()), (1, 2400));
}

#[test]
fn a_long_chat_whose_turns_are_rewritten_is_refused_early() {
    let rewriting = template("m.content if loop.last or m.role != 'assistant' else '-'");
    let forgetful = ChatTemplate::new("{{ messages[-2:] | join(attribute='content') }}").unwrap();
    for (template, count) in [(rewriting, 1200), (forgetful, 1600)] {
        let error = template.transcripts(&plain(), &exchanges(count)).unwrap_err();
        assert!(error.to_string().contains("the limit is 16777216"), "{error}");
    }
}

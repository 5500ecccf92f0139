//! A hub that fails. One bad answer costs nothing, and after any number of them the next run needs no help.

use super::{
    mock::{HEADERS, LISTING},
    *,
};
use std::{process::Stdio, thread};

const SHARD: &str = "model-00002-of-00002.safetensors";

fn recovers_from(fault: Fault, targets: &[&'static str]) {
    let files = sharded_safetensors(Weights::Random(1));
    let right = expected(&files);
    let check = |target, times| {
        let (sandbox, mock) = serve(files.clone());
        mock.state().fault = Some((fault, target, times));
        if times == ALWAYS {
            sandbox.fails(LOGITS, 1, "hf:o/r: ");
            mock.state().fault = None;
        }
        assert_eq!(sandbox.logits_of("hf:o/r"), right, "{target}, {times} times");
        assert!(mock.state().fault.is_none_or(|(.., left)| left == 0), "{target} was never asked for");
    };
    // Side by side, since most of the time is spent waiting to try again.
    thread::scope(|scope| {
        for (&target, times) in targets.iter().flat_map(|target| [(target, 1), (target, ALWAYS)]) {
            scope.spawn(move || check(target, times));
        }
    });
}

const BODIES: [&str; 3] = [LISTING, "config.json", SHARD];
const ALL: [&str; 4] = [LISTING, HEADERS, "config.json", SHARD];

#[test]
fn a_body_that_is_cut_short() {
    recovers_from(Fault::CutShort, &BODIES);
}

#[test]
fn a_body_that_is_cut_short_and_has_no_length() {
    recovers_from(Fault::CutUnannounced, &BODIES);
}

#[test]
fn a_body_that_is_too_long() {
    recovers_from(Fault::TooLong, &BODIES);
}

#[test]
fn zeroed_bytes() {
    recovers_from(Fault::Zeroed, &BODIES);
}

#[test]
fn a_web_page_with_status_200() {
    recovers_from(Fault::WebPage, &ALL);
}

#[test]
fn too_many_requests() {
    recovers_from(Fault::Status(429), &ALL);
}

#[test]
fn a_hub_that_is_unavailable() {
    recovers_from(Fault::Status(503), &ALL);
}

#[test]
fn a_hub_that_hangs_up() {
    recovers_from(Fault::HangUp, &ALL);
}

#[test]
fn a_broken_download_resumes_where_the_server_allows() {
    let file = gguf("m.gguf", &bare(), 1);
    let (right, half) = (expected(std::slice::from_ref(&file)), file.1.len() / 2);
    for (fault, ignores_ranges) in [(Fault::CutShort, false), (Fault::Stall, false), (Fault::CutShort, true)] {
        let (mut sandbox, mock) = serve(vec![file.clone()]);
        sandbox.set("HF_HUB_DOWNLOAD_TIMEOUT", if fault == Fault::Stall { "2" } else { "" });
        mock.state().fault = Some((fault, "m.gguf", 1));
        mock.state().ignores_ranges = ignores_ranges;
        assert_eq!(sandbox.logits_of("hf:o/r"), right);
        assert_eq!(mock.state().sent.last().unwrap().1, if ignores_ranges { 0 } else { half });
    }
}

#[test]
fn a_run_that_is_killed_leaves_a_download_to_resume() {
    let files = vec![gguf("m.gguf", &bare(), 1)];
    let (sandbox, mock) = serve(files.clone());
    mock.state().fault = Some((Fault::Stall, "m.gguf", 1));
    let mut run = sandbox.command(LOGITS).spawn().unwrap();
    let half = files[0].1.len() / 2;
    while json(&sandbox.succeeds("list --json").stdout)[0]["bytes"] != half {
        assert!(run.try_wait().unwrap().is_none());
    }
    run.kill().unwrap();
    run.wait().unwrap();
    assert!(sandbox.succeeds("list").stdout.contains("unfinished"));
    assert_eq!(sandbox.logits_of("hf:o/r"), expected(&files));
    assert_eq!(mock.state().sent.last().unwrap().1, half);
}

#[test]
fn a_download_that_goes_on_after_the_repository_changed_is_of_one_commit() {
    let [old, new] = [1, 2].map(|seed| sharded_safetensors(Weights::Random(seed)));
    let (sandbox, mock) = serve(old);
    mock.state().fault = Some((Fault::CutShort, SHARD, ALWAYS));
    sandbox.fails(LOGITS, 1, "cut short");
    mock.state().fault = None;
    mock.publish("main", new.clone());
    assert_eq!(sandbox.logits_of("hf:o/r"), expected(&new));
    assert!(!sandbox.succeeds("list").stdout.contains("unfinished"));
}

#[test]
fn a_repository_that_changes_during_a_download_is_taken_as_it_was() {
    let [old, new] = [1, 2].map(|seed| sharded_safetensors(Weights::Random(seed)));
    let (mut sandbox, mock) = serve(old.clone());
    sandbox.set("HF_HUB_DOWNLOAD_TIMEOUT", "2");
    mock.state().fault = Some((Fault::Stall, "config.json", 1));
    thread::scope(|scope| {
        let run = scope.spawn(|| sandbox.logits_of("hf:o/r"));
        while mock.state().sent.is_empty() && !run.is_finished() {
            thread::sleep(std::time::Duration::from_millis(10));
        }
        mock.publish("main", new);
        assert_eq!(run.join().unwrap(), expected(&old));
    });
}

#[test]
fn an_update_that_fails_leaves_the_model_as_it_was() {
    let [old, new] = [1, 2].map(|seed| sharded_safetensors(Weights::Random(seed)));
    let (mut sandbox, mock) = serve(old);
    let before = sandbox.logits_of("hf:o/r");
    mock.publish("main", new);
    mock.state().fault = Some((Fault::Zeroed, SHARD, ALWAYS));
    sandbox.fails("pull hf:o/r", 1, "wrong hash");
    sandbox.disconnect();
    assert_eq!(sandbox.logits_of("hf:o/r"), before);
}

#[test]
fn runs_at_the_same_time_download_and_convert_once() {
    let (sandbox, mock) = serve(safetensors(Weights::Random(1)));
    let start = || sandbox.command("pull hf:o/r").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let runs = [start(), start(), start()].map(|run| Done::from(run.wait_with_output().unwrap()));
    runs.iter().for_each(|run| assert!(run.code == 0 && run.stdout == runs[0].stdout, "{}{}", run.stdout, run.stderr));
    assert_eq!(runs.iter().filter(|run| run.stderr.contains("Converting")).count(), 1);
    assert_eq!(mock.sent(), ["config.json", "model.safetensors"]);
}

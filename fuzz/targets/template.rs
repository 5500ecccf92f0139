//! Any text is refused with an error or rendered, and takes no more memory than its limits and its length allow.

#![no_main]

use serde_json::{Value, json};
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use tensorite_jinja::{Limits, Template, Variables};

/// Small, so that the fuzzer reaches them often and quickly.
const LIMITS: Limits = Limits { steps: 20_000, memory: 1 << 20, text: 1 << 15 };

static INPUT: LazyLock<Value> = LazyLock::new(|| {
    let call = json!({"function": {"name": "f", "arguments": {"a": [1, -2.5, null, true]}}});
    let reply = json!({"role": "assistant", "content": "<think>Σ</think>\r\n🦙 %s {0}", "tool_calls": [call]});
    json!({"messages": [{"role": "user", "content": " é\t"}, reply], "tools": [call], "add_generation_prompt": true})
});

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (source, input) = (String::from_utf8_lossy(bytes), INPUT.as_object().unwrap());
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    let variables = Variables { own: &[("eos_token", "</s>")], input };
    if let Ok(rendered) = Template::new(&source).and_then(|template| template.render_within(variables, LIMITS)) {
        let (text, marks) = (rendered.text, rendered.from_input);
        assert!(text.len() <= LIMITS.text && marks.len() == text.len());
        assert!((1..text.len()).all(|at| marks[at] == marks[at - 1] || text.is_char_boundary(at)));
    }
    // A list that grows is there twice for a moment.
    assert!(PEAK.load(Relaxed) - before <= 2 * LIMITS.memory + 512 * source.len());
    // No cycle leaks. What stays belongs to a thread that is still ending.
    assert!(LIVE.load(Relaxed).saturating_sub(before) < 4096);
});

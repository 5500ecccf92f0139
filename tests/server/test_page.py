"""The chat page in Chromium. Where a test needs a certain reply, the browser is handed that stream."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKDOWN = """# Title
Some **bold**, *slanted* and `<code>` text in snake_case_name, with 2 * 3 * 4 and [a link](https://site.example/a_(b)).

1. One
   - Inner
2. Two

> Quoted

| Left | Right |
|---|---|
| a | b \\| c |

```python
print("**not bold**", "a line that is far too long for the screen of any telephone, and so must scroll by itself")
"""
HOSTILE = """<script>window.ran = 1</script> <img src=x onerror="window.ran = 1"> <b>tag</b> &amp;
[click](javascript:window.ran=1) ![image](https://site.example/image.png) [quote](https://site.example/"onclick="x)
"""


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
def page(browser, server):
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda own: own.url.startswith("http://127.0.0.1:") or faults.append(own.url))
        page.goto(server.url)
        yield page
        assert not faults


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def script(page, content, reasoning=""):
    deltas = [
        {"reasoning_content": reasoning},
        *({"content": content[at : at + 7]} for at in range(0, len(content), 7)),
    ]
    body = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas) + "data: [DONE]\n\n"
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body))


def wait_for_reply(page):
    expect(page.locator(".assistant").last).to_have_attribute("aria-busy", "false")


def test_a_chat_with_a_system_prompt_a_retry_and_a_reload(page):
    expect(page.locator("#model")).to_contain_text("SmolLM2")
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Answer briefly.")
    page.get_by_label("Temperature").fill("0")
    send(page, "What is the capital of France?")
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    with page.expect_request("**/v1/chat/completions") as sent:
        page.get_by_role("button", name="Retry").click()
    assert [own["role"] for own in sent.value.post_data_json["messages"]] == ["system", "user"]
    wait_for_reply(page)
    page.reload()
    expect(page.locator(".answer")).to_contain_text("Paris")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)


def test_stop_keeps_the_text_and_ends_the_work(page, server):
    endless = {"ignore_eos": True}
    page.route("**/v1/chat/completions", lambda own: own.continue_(post_data=own.request.post_data_json | endless))
    before = server.metric("requests_abandoned_total")
    send(page, "Tell a story.")
    expect(page.locator(".answer")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".speed")).to_have_text("Stopped")
    while server.metric("requests_admitted"):
        page.wait_for_timeout(10)
    assert server.metric("requests_abandoned_total") == before + 1 and page.locator(".answer").inner_text()


@pytest.mark.parametrize("width", [1200, 360])
def test_markdown_and_folded_reasoning_fit_the_window(page, width, tmp_path):
    page.set_viewport_size({"width": width, "height": 760})
    script(page, MARKDOWN, "Let me see.")
    send(page, "Show me " + "everything" * 9)
    wait_for_reply(page)
    found = {"h2": "Title", "strong": "bold", "em": "slanted", "p code": "<code>", "ol ul li": "Inner", "a": "a link"}
    for selector, text in (found | {"blockquote": "Quoted", "td:last-child": "b | c"}).items():
        assert page.locator(f".answer {selector}").all_inner_texts() == [text]
    assert page.locator(".answer pre").inner_text().startswith('print("**not bold**"')
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.locator("summary").click()
    expect(page.get_by_text("Let me see.")).to_be_visible()
    page.screenshot(path=tmp_path / "page.png")
    assert page.evaluate("[document.body, scroller].every((own) => own.scrollWidth <= innerWidth)")


def test_no_text_becomes_markup(page):
    script(page, HOSTILE, HOSTILE)
    send(page, HOSTILE)
    wait_for_reply(page)
    assert page.locator(".user").text_content() == page.locator(".reasoning").text_content() == HOSTILE
    assert HOSTILE.splitlines()[0] in page.locator(".answer").inner_text() and page.evaluate("window.ran") is None
    tags = page.locator(".answer *").evaluate_all("(all) => all.map((own) => [own.tagName, own.protocol, own.onclick])")
    assert tags == [["P", None, None], ["A", "https:", None], ["A", "https:", None]]


def test_marks_nested_without_end_are_shown(page):
    script(page, "\n\n".join(mark * 5000 + "end" for mark in ["> ", "- ", "*a ", "[", "_a **b "]))
    send(page, "hi")
    wait_for_reply(page)
    assert page.locator(".answer").inner_text().count("end") == 5


def test_the_page_asks_for_a_key_and_shows_errors(page, serve):
    page.goto(serve("--api-key", "sesame", "-c", "64").url)
    send(page, "word " * 99)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("sesame")
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("the context holds 64")

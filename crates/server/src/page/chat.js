// The conversation: what is sent, how a reply streams in, and what the tab remembers.

import { render } from "./markdown.js";

const $ = (id) => document.getElementById(id);

// Each has a `role` and a `content`. A reply also has `reasoning`, `speed` and `error`.
let turns = JSON.parse(sessionStorage.getItem("turns") ?? "[]");
// Stops the reply that is streaming, if there is one.
let running = null;

function remember(name, value) {
  try {
    sessionStorage.setItem(name, value);
  } catch {
    // A chat that is too long to keep goes on, and a reload starts anew.
    sessionStorage.removeItem(name);
  }
}

function showSettings(isShown) {
  $("settings").hidden = !isShown;
  $("show-settings").ariaExpanded = isShown;
}

async function call(path, options = {}) {
  const key = $("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    showSettings(true);
    throw new Error("The server wants its API key. Enter it under Settings.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the reply did.");
}

function request() {
  const messages = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  for (const { role, content } of turns.filter((turn) => turn.content)) {
    // After a reply that failed, two of the user's messages meet, and many templates want turns to alternate.
    if (messages.at(-1)?.role === role) messages.at(-1).content += `\n\n${content}`;
    else messages.push({ role, content });
  }
  return JSON.stringify({
    messages,
    stream: true,
    stream_options: { include_usage: true },
    temperature: $("temperature").value ? Number($("temperature").value) : null,
    chat_template_kwargs: $("think").value ? { enable_thinking: $("think").value === "on" } : null,
  });
}

// The page follows a reply, unless the reader has scrolled up.
function update(node, turn) {
  const scroller = $("scroller");
  const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  node.querySelector("details").hidden = !turn.reasoning;
  node.querySelector(".reasoning").textContent = turn.reasoning;
  render(node.querySelector(".answer"), turn.content);
  Object.assign(node.querySelector(".error"), { textContent: turn.error, hidden: !turn.error });
  node.querySelector(".speed").textContent = turn.speed;
  node.querySelector(".copy").hidden = !turn.content || !navigator.clipboard;
  if (follows) scroller.scrollTop = scroller.scrollHeight;
}

function show(turn) {
  let node;
  if (turn.role === "user") {
    node = Object.assign(document.createElement("article"), { className: "user", dir: "auto" });
    node.textContent = turn.content;
  } else {
    node = $("reply").content.firstElementChild.cloneNode(true);
    node.querySelector(".copy").onclick = () => navigator.clipboard.writeText(turn.content);
    node.querySelector(".retry").onclick = () => {
      turns.pop();
      node.remove();
      reply();
    };
    update(node, turn);
  }
  $("turns").append(node);
  $("scroller").scrollTop = $("scroller").scrollHeight;
  return node;
}

function setRunning(node, controller) {
  running = controller;
  node.ariaBusy = $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
  remember("turns", JSON.stringify(turns));
}

async function reply() {
  const turn = { role: "assistant", content: "", reasoning: "", speed: "", error: "" };
  turns.push(turn);
  const node = show(turn);
  setRunning(node, new AbortController());
  $("message").focus();
  let frame = null;
  try {
    const response = await call("v1/chat/completions", { method: "POST", body: request(), signal: running.signal });
    for await (const { choices: [choice], timings } of chunks(response)) {
      turn.content += choice?.delta.content ?? "";
      turn.reasoning += choice?.delta.reasoning_content ?? "";
      if (choice?.finish_reason === "length") turn.error = "The context is full. Start a new chat to go on.";
      if (timings) {
        const [speed, wait] = [timings.predicted_per_second.toFixed(1), (timings.prompt_ms / 1000).toFixed(2)];
        turn.speed = `${timings.predicted_n} tokens · ${speed} tokens/s · first in ${wait} s`;
      }
      frame ??= requestAnimationFrame(() => {
        frame = null;
        update(node, turn);
      });
    }
  } catch (error) {
    if (error.name === "AbortError") turn.speed = "Stopped";
    else turn.error = error instanceof TypeError ? `The server cannot be reached: ${error.message}` : error.message;
  }
  cancelAnimationFrame(frame);
  setRunning(node, null);
  update(node, turn);
}

async function showModel() {
  // A server that fails here fails the first message too, which shows why.
  const list = await call("v1/models").then((response) => response.json(), () => null);
  $("model").textContent = list?.data[0].id ?? "";
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const turn = { role: "user", content: $("message").value };
  if (running || !turn.content.trim()) return;
  $("message").value = "";
  turns.push(turn);
  show(turn);
  reply();
};
$("message").onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  running?.abort();
  turns = [];
  remember("turns", "[]");
  $("turns").replaceChildren();
  $("message").focus();
};
$("show-settings").onclick = () => showSettings($("settings").hidden);
$("key").onchange = showModel;
for (const name of ["system", "temperature", "think", "key"]) {
  $(name).value = sessionStorage.getItem(name) ?? "";
  $(name).oninput = () => remember(name, $(name).value);
}
turns.forEach(show);
showModel();

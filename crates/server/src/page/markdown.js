// Markdown to DOM nodes. Text only ever becomes text nodes, and tags come from this file alone.

// Deeper quotes, lists and emphasis stay as they were written.
const DEEPEST = 12;

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;

// A span's length is bounded, so that marks which never close cost little.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]|#<>])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
    /!?\[(?<label>[^[\]]{1,999})\]\((?<target>(?:[^\s()]|\([^\s()]*\)){1,2000})\)/,
    /(?<address>https?:\/\/[^\s<>()"]*[^\s<>()".,;:!?'*])/,
    /(?<mark>\*{1,3}|~~|\b_{1,3})(?![\s*_])(?<marked>.{1,999}?)(?<![\s*_])\k<mark>(?!\*|(?<=_)\w)/,
  ].map((part) => part.source).join("|"),
  "gsu",
);

function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  children.forEach((child) => node.append(child));
  return node;
}

// An image is a link too, since fetching it could carry the chat to another site.
function link(href, children) {
  const properties = { href, title: href, target: "_blank", rel: "noreferrer" };
  return /^https?:\/\//i.test(href) && element("a", children, properties);
}

function span({ escaped, code, label, target, address, mark, marked }, depth) {
  if (escaped) return escaped;
  if (code) return element("code", [code]);
  if (label) return link(target, inline(label, depth + 1));
  if (address) return link(address, [address]);
  const children = inline(marked, depth + 1);
  if (mark === "~~") return element("del", children);
  if (mark.length === 3) return element("strong", [element("em", children)]);
  return element(mark.length === 2 ? "strong" : "em", children);
}

function inline(text, depth) {
  const nodes = [];
  let end = 0;
  for (const match of depth < DEEPEST ? text.matchAll(SPAN) : []) {
    nodes.push(text.slice(end, match.index), span(match.groups, depth) || match[0]);
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, most) => line.slice(Math.min(most, indentOf(line)));

class Blocks {
  constructor(lines, depth) {
    Object.assign(this, { lines, depth, at: 0 });
  }

  all() {
    const nodes = [];
    while (this.at < this.lines.length) {
      if (this.lines[this.at].trim()) nodes.push((this.reader() ?? this.paragraph).call(this));
      else this.at++;
    }
    return nodes;
  }

  // The method for the block that starts here, unless that is a paragraph.
  reader() {
    const line = this.lines[this.at];
    if (FENCE.test(line)) return this.code;
    if (HEADING.test(line)) return this.heading;
    if (RULE.test(line)) return this.rule;
    if (this.depth < DEEPEST && QUOTE.test(line)) return this.quote;
    if (this.depth < DEEPEST && ITEM.test(line)) return this.list;
    if (line.includes("|") && TABLE_RULE.test(this.lines[this.at + 1] ?? "")) return this.table;
    return null;
  }

  takeWhile(holds) {
    const start = this.at;
    while (this.at < this.lines.length && holds(this.lines[this.at])) this.at++;
    return this.lines.slice(start, this.at);
  }

  nested(tag, lines) {
    return element(tag, new Blocks(lines, this.depth + 1).all());
  }

  paragraph() {
    return element("p", inline(this.takeWhile((line) => line.trim() && !this.reader()).join("\n"), 0));
  }

  // A fence that is still open runs to the end, as it does while a reply streams.
  code() {
    const [, indent, fence] = FENCE.exec(this.lines[this.at++]);
    const lines = this.takeWhile((line) => !(line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim())));
    this.at++;
    return element("pre", [element("code", [lines.map((line) => dedent(line, indent.length)).join("\n")])]);
  }

  heading() {
    const [, marks, text] = HEADING.exec(this.lines[this.at++]);
    return element(`h${Math.min(marks.length + 1, 6)}`, inline(text, 0));
  }

  rule() {
    this.at++;
    return element("hr");
  }

  quote() {
    return this.nested("blockquote", this.takeWhile((line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, "")));
  }

  list() {
    const [, indent, start] = ITEM.exec(this.lines[this.at]);
    const items = [];
    while (this.at < this.lines.length && this.reader() === this.list) {
      const [marker, , number] = ITEM.exec(this.lines[this.at]);
      if (!number !== !start) break;
      const first = this.lines[this.at++].slice(marker.length);
      const rest = this.takeWhile((line) => !line.trim() || indentOf(line) > indent.length + 1);
      items.push(this.nested("li", [first, ...rest.map((line) => dedent(line, marker.length))]));
    }
    return start ? element("ol", items, { start: Number(start) }) : element("ul", items);
  }

  table() {
    const [head, , ...body] = this.takeWhile((line) => line.includes("|"));
    const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
    const row = (tag, line) => element("tr", cells(line).map((cell) => element(tag, inline(cell.trim(), 0))));
    const table = element("table", [row("th", head), ...body.map((line) => row("td", line))]);
    return element("div", [table], { className: "table" });
  }
}

// Blocks that have not changed stay, and with them the reader's selection.
export function render(parent, text) {
  const nodes = new Blocks(text.split(/\r?\n/), 0).all();
  const kept = [...parent.childNodes].findIndex((old, index) => !old.isEqualNode(nodes[index] ?? null));
  while (kept >= 0 && parent.childNodes.length > kept) parent.lastChild.remove();
  nodes.slice(parent.childNodes.length).forEach((node) => parent.append(node));
}

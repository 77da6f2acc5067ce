// The trace viewer. The run's text enters the document only through `safeText`, as text nodes, so it is never markup.
// The list is virtualized: only the rows in the viewport exist as elements.
"use strict";

const ROW_HEIGHT = 26; // pixels
const MARGIN = 20; // pixels to the left of the outermost row
const INDENT = 18; // pixels for each level of the tree, if the column is wide enough
const OVERSCAN = 4; // rows drawn above and below the viewport
const PREVIEW_LENGTH = 240; // characters of generated text shown in a row
const INSERTED_LENGTH = 20; // characters of a controller's appended text shown before that
const LONG_PATH = 600; // the details repeat a step on its own if more characters than this precede it
// Control characters, direction overrides and lone surrogates are invisible or affect nearby text, so they are escaped.
const INVISIBLE = /([\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff])/u;
const STATES = { budget: "out of budget", running: "unfinished" };

const $ = (id) => document.getElementById(id);
const run = JSON.parse($("run").textContent);
const spans = run.spans.map((stored) => ({
  parent: null, source: null, among: [], status: "running", text: "", inserted: "", offset: 0, attempts: 0,
  prompt_tokens: 0, cached_tokens: 0, completion_tokens: 0, reward_tokens: 0,
  ...stored,
  calls: [], steps: [], scores: [], tools: [], step: 0, spent: 0,
}));
const root = spans[0];
const winner = spans[root?.source];
const duration = run.usage.seconds || 1;

for (const span of spans) {
  const source = spans[span.source];
  spans[span.parent]?.calls.push(span);
  spans[span.under]?.steps.push(span);
  if (span.kind === "generate") span.step = (source?.step ?? 0) + 1;
  if (span.kind === "score") source?.scores.push(span);
  if (span.kind === "tool") source?.tools.push(span);
}
for (const span of [...spans].reverse()) {
  span.spent += span.completion_tokens;
  if (span.parent !== null) spans[span.parent].spent += span.spent;
  // A controller may set a score itself, as a judge does. The innermost one that returned the generation counts.
  if (span.kind === "controller" && span.source !== null) spans[span.source].returnedScore ??= span.score;
  const next = span.steps.filter((step) => step.kind !== "tool");
  const over = next.length ? next.every((step) => step.dead) : !["ok", "cut off"].includes(span.state);
  span.dead = over && !span.winning && span.kind !== "controller";
}

const stepwise = spans.some((span) => span.step > 1);

const VIEWS = {
  search: { above: (span) => spans[span.under], below: (span) => span.steps },
  winner: { above: (span) => spans[span.under], below: (span) => span.steps.filter((step) => step.winning) },
  calls: { above: (span) => spans[span.parent], below: (span) => span.calls },
};
let view = VIEWS.search;
let rows = []; // The unfolded tree in reading order. Each row is {span, index, depth, above, last, place, siblings}
let rowOf = new Map();
let levels = 0;
let selected = root;
const folded = new Set();

// Text

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  for (const child of children) if (child) made.append(child);
  return made;
}

function safeText(text, className = "", tag = "bdi") {
  const made = element(tag, className);
  text.replaceAll("\r\n", "\n").split(INVISIBLE).forEach((part, index) => {
    const code = () => "\\u" + part.charCodeAt(0).toString(16).padStart(4, "0");
    made.append(index % 2 ? element("span", "control", code()) : part);
  });
  return made;
}

function preview(text, className) {
  const start = Array.from(text.trim().slice(0, 2 * PREVIEW_LENGTH)).slice(0, PREVIEW_LENGTH).join("");
  return start ? safeText(start.replace(/[\r\n]+/g, " ↵ "), className) : null;
}

const count = (number) => number.toLocaleString("en");
const time = (seconds) => (seconds < 1 ? `${Number((seconds * 1000).toPrecision(3))} ms` : `${seconds.toFixed(2)} s`);
const stateOf = (span) => (span.state === "ok" ? "" : STATES[span.state] ?? span.state);
const badge = (span) => stateOf(span) && element("span", "state", stateOf(span));
const spends = (span) => span.kind === "generate" || span.kind === "controller";
const errorOf = (span) => span.error ?? span.scores.find((score) => score.error)?.error;

function scoreOf(span) {
  const score = span.score ?? span.scores.findLast((each) => each.score !== undefined)?.score ?? span.returnedScore;
  if (score === undefined) return "";
  const size = Math.abs(score);
  if (!Number.isFinite(size)) return score;
  if (size >= 1e5 || (size && size < 1e-3)) return score.toExponential(1);
  return score.toFixed(size < 10 ? 3 : size < 1000 ? 1 : 0);
}

function appendFacts(list, pairs) {
  for (const [name, value] of pairs) {
    if (value) list.append(element("div", "", element("dt", "", name), element("dd", "", safeText(value))));
  }
  return list;
}

// The header

function showHeader() {
  const { usage } = run;
  document.title = `Trace: ${safeText(run.question.slice(0, 80)).textContent}`;
  $("question").append(safeText(run.question || "A run"));
  for (const [index, src] of run.images.entries()) {
    $("images").append(Object.assign(new Image(), { src, alt: `Image ${index + 1} of the prompt` }));
  }
  const endings = { cancelled: "The run was interrupted.", running: "The run had not finished." };
  let outcome = root ? endings[root.status] ?? `The run failed with ${root.error}` : "Nothing ran.";
  if (root?.status === "ok") outcome = root.answer === undefined ? "No answer." : `Answer: ${root.answer}`;
  $("outcome").append(safeText(outcome));
  $("outcome").classList.toggle("answered", root?.answer !== undefined);
  const generations = (state) => spans.filter((span) => span.kind === "generate" && span.state === state).length;
  const ifAny = (number) => number && count(number);
  appendFacts($("totals"), [
    ["Samples", count(usage.samples)],
    ["Pruned", ifAny(generations("pruned"))],
    ["Cancelled", ifAny(generations("cancelled"))],
    ["Failed", ifAny(generations("failed"))],
    ["Out of budget", ifAny(generations("budget"))],
    ["Tokens", count(usage.completion_tokens)],
    ["Prompt tokens", `${count(usage.prompt_tokens)} (${count(usage.cached_tokens)} cached)`],
    ["Scores", ifAny(usage.scores)],
    ["Reward tokens", ifAny(usage.reward_tokens)],
    ["Tool calls", ifAny(usage.tool_calls)],
    ["Time", time(usage.seconds)],
    ["Seed", run.seed],
  ]);
  $("axis").append(element("span", "", "Timeline"), element("span", "", time(usage.seconds)));
  $("to-winner").disabled = $("view").options[1].disabled = !winner;
}

// The tree

function flatten(unfolded) {
  const found = [];
  const pending = root ? [{ span: root, depth: 0, place: 1, siblings: 1 }] : [];
  while (pending.length) {
    const row = pending.pop();
    row.index = found.push(row) - 1;
    if (row.above) row.above.last = row;
    const below = unfolded(row.span) ? view.below(row.span) : [];
    for (let place = below.length; place; place--) {
      pending.push({ span: below[place - 1], depth: row.depth + 1, above: row, place, siblings: below.length });
    }
  }
  return found;
}

function layOut() {
  rows = flatten((span) => !folded.has(span));
  rowOf = new Map(rows.map((row) => [row.span, row]));
  levels = rows.reduce((most, row) => Math.max(most, row.depth), 0);
  $("rows").style.height = `${rows.length * ROW_HEIGHT}px`;
  $("fold").textContent = folded.size ? "Unfold all" : "Fold all";
}

// Maps each depth to its indent in pixels. If the tree is too deep for its column, only the visible depths are indented.
function indents(shown) {
  const room = $("columns").firstElementChild.offsetWidth * 0.45;
  if (levels * INDENT <= room) return new Map(Array.from({ length: levels + 1 }, (_, depth) => [depth, depth * INDENT]));
  const depths = [...new Set(shown.flatMap((row) => [Math.max(row.depth - 1, 0), row.depth]))].sort((a, b) => a - b);
  const unit = Math.min(INDENT, room / depths.length);
  return new Map(depths.map((depth, rank) => [depth, Math.round(rank * unit)]));
}

function draw() {
  const tree = $("tree");
  const first = Math.max(0, Math.floor(tree.scrollTop / ROW_HEIGHT) - OVERSCAN);
  const end = Math.ceil((tree.scrollTop + tree.clientHeight) / ROW_HEIGHT) + OVERSCAN;
  const shown = rows.slice(first, end);
  const indent = indents(shown);
  const made = shown.map((row) => rowElement(row, indent.get(row.depth)));
  const edge = (from, to, width, winning) => {
    const line = element("div", winning ? "edge winning" : "edge");
    const top = Math.max(from.index * ROW_HEIGHT + ROW_HEIGHT / 2 + 5, first * ROW_HEIGHT);
    const bottom = Math.min(to.index * ROW_HEIGHT + ROW_HEIGHT / 2 + 1, end * ROW_HEIGHT);
    const left = MARGIN + indent.get(from.depth) + 6;
    Object.assign(line.style, { left: `${left}px`, top: `${top}px`, width: `${width}px`, height: `${bottom - top}px` });
    made.push(line);
  };
  for (const row of shown) {
    if (row.above) edge(row.above, row, Math.max(0, indent.get(row.depth) - indent.get(row.depth - 1) - 5), row.span.winning);
  }
  for (let row = shown.at(-1); row; row = row.above) { // These edges continue to rows below the viewport.
    if (!indent.has(row.depth) || !(row.last?.index >= end)) continue;
    edge(row, row.last, 0, view.below(row.span).some((step) => step.winning && rowOf.get(step).index >= end));
  }
  $("rows").replaceChildren(...made);
  if ($(`span-${selected?.id}`)) tree.setAttribute("aria-activedescendant", `span-${selected.id}`);
  else tree.removeAttribute("aria-activedescendant");
}

function rowElement({ span, index, depth, place, siblings }, indent) {
  const label = element("span", "label", element("span", "expander"));
  label.style.paddingLeft = `${indent}px`;
  if (stepwise && span.step) label.append(element("span", "depth", `${span.step}`));
  label.append(badge(span), wordsOf(span));
  const tokens = spends(span) ? count(span.spent) : "";
  const made = element(
    "div", `row cells ${span.kind}`, label, element("span", "", preview(span.answer ?? "")),
    element("span", "score", scoreOf(span)), element("span", "tokens", tokens),
    element("span", "lane", bar(span), ...(view === VIEWS.calls ? [] : span.scores.slice(-50).map(bar))),
  );
  made.id = `span-${span.id}`;
  made.classList.toggle("winning", Boolean(span.winning));
  made.classList.toggle("dead", span.dead);
  Object.assign(made.dataset, { index, state: span.state });
  Object.assign(made.style, { top: `${index * ROW_HEIGHT}px`, height: `${ROW_HEIGHT}px` });
  const aria = { level: depth + 1, posinset: place, setsize: siblings, selected: span === selected };
  if (view.below(span).length) aria.expanded = !folded.has(span);
  for (const [name, value] of Object.entries(aria)) made.setAttribute(`aria-${name}`, value);
  made.setAttribute("role", "treeitem");
  return made;
}

function wordsOf(span) {
  const parts = [];
  if (span.kind === "generate") {
    if (span.name !== "generator") parts.push(preview(`${span.name}:`, "note"));
    if (span.prompt !== undefined && span.source !== null) parts.push(element("span", "given", "reply:"));
    const cue = Array.from(span.inserted);
    parts.push(preview(cue.length > INSERTED_LENGTH ? `…${cue.slice(-INSERTED_LENGTH).join("")}` : span.inserted, "given"), preview(span.text));
    if (span.tools.length) parts.push(preview(`calls ${span.tools.map((call) => call.name).join(", ")}`, "note"));
  } else if (span.kind === "tool") {
    parts.push(preview(`${span.name} ${span.prompt ?? ""}`, "given"), span.state === "ok" && preview(`→ ${span.text}`));
  } else {
    parts.push(preview(span.kind === "score" ? `Score by ${span.worker ?? span.name}` : span.name));
  }
  if (span.state === "failed") parts.push(preview(errorOf(span) ?? "", "error"));
  const said = parts.filter(Boolean);
  const blank = span.text.includes("\n") ? "↵" : "no text";
  if (!said.length) said.push(element("span", "note", span.attempts ? blank : "never reached a worker"));
  return element("span", "words", ...said.flatMap((part, index) => (index ? [" ", part] : [part])));
}

function bar(span) {
  const made = element("span", { score: "bar scoring", tool: "bar calling" }[span.kind] ?? "bar");
  made.style.left = `min(${(100 * span.start) / duration}%, 100% - 2px)`;
  made.style.width = `${(100 * ((span.end ?? duration) - span.start)) / duration}%`;
  return made;
}

// The details

// Rebuilds the text that precedes a generation, as [text, class] pairs in reading order. `offset` counts code points, as
// Python does, so strings are split with Array.from.
function textBefore(span) {
  const pieces = [];
  let excess = 0;
  const add = (text, className) => {
    const points = excess ? Array.from(text) : null;
    if (text) pieces.push([points ? points.slice(0, -excess).join("") : text, className]);
    if (points) excess = Math.max(0, excess - points.length);
  };
  for (let step = span; ; step = spans[step.source]) {
    add(step.inserted, "given");
    if (step.source === null || step.prompt !== undefined) return { first: step, pieces: pieces.reverse() };
    const { text } = spans[step.source];
    excess += Math.max(0, Array.from(text).length - step.offset);
    add(text, "earlier");
  }
}

function turnOf(span, highlighted) {
  const { first, pieces } = textBefore(span);
  const text = element("p", "prose");
  if (span.thought_opener) text.append(safeText(span.thought_opener, "given", "span"));
  for (const [piece, className] of pieces) text.append(safeText(piece, highlighted || className === "given" ? className : "", "span"));
  text.append(safeText(span.text, highlighted && pieces.length ? "own" : "", "span"));
  return { prompt: first.prompt, text: text.textContent ? text : null };
}

function showDetails(span) {
  const callers = [];
  for (let caller = spans[span.parent]; caller; caller = spans[caller.parent]) callers.push(caller.name);
  const scores = span.kind === "generate" && span.scores.length ? span.scores : [span];
  const scoreLine = (each) => {
    const score = each.score ?? each.returnedScore;
    const value = typeof score === "number" ? Number(score.toPrecision(6)) : score;
    return each.kind === "score" ? `${value ?? stateOf(each)} (${each.worker ?? each.name})` : value;
  };
  const titles = { generate: stepwise ? `Step ${span.step}` : "Sample", score: "Score", tool: `Tool: ${span.name}` };
  const votes = new Map();
  for (const id of span.among) votes.set(spans[id].answer, (votes.get(spans[id].answer) ?? 0) + 1);
  const tally = [...votes].sort((a, b) => b[1] - a[1]).map(([answer, n]) => `${answer ?? "no answer"} ×${n}`);
  const list = appendFacts(element("dl"), [
    ["Answer", span.answer],
    ["Score", scores.map(scoreLine).join(", ")],
    ["Chose from", tally.slice(0, 12).join(", ") + (tally.length > 12 ? ", …" : "")],
    ["Ended by", span.kind === "generate" && span.finish_reason],
    ["Tokens", spends(span) && count(span.spent)],
    ["Prompt tokens", span.prompt_tokens && `${count(span.prompt_tokens)} (${count(span.cached_tokens)} cached)`],
    ["Reward tokens", span.reward_tokens && count(span.reward_tokens)],
    ["Time", span.end === undefined ? `from ${time(span.start)}` : `${time(span.end - span.start)}, from ${time(span.start)}`],
    ["Worker", span.worker && `${span.worker}${span.name === "generator" || span.kind === "tool" ? "" : ` as ${span.name}`}`],
    ["Adapter", span.adapter],
    ["Attempts", span.attempts > 1 && count(span.attempts)],
    ["Called by", callers.reverse().join(" › ")],
  ]);
  const shown = span.kind === "generate" ? span : span.kind !== "tool" && spans[span.source];
  const turn = shown ? turnOf(shown, shown === span) : {};
  const sections = [
    ["Error", errorOf(span) && safeText(errorOf(span), "prose error", "p")],
    ["Arguments", span.kind === "tool" && span.prompt && safeText(span.prompt, "prose", "p")],
    ["Result", span.kind === "tool" && span.state === "ok" && safeText(span.text, "prose", "p")],
    ["Prompt", turn.prompt && safeText(turn.prompt, "prose", "p")],
    ["This step", shown === span && turn.text?.textContent.length - span.text.length > LONG_PATH && safeText(span.text, "step", "p")],
    [{ generate: "Text", score: "The generation that it judged", controller: "The generation that it returned" }[span.kind], turn.text],
  ];
  const head = element("div", "", element("h2", "", safeText(titles[span.kind] ?? span.name), badge(span)));
  head.dataset.state = span.state;
  $("details").replaceChildren(head, list, ...sections.flatMap(([title, body]) => (body ? [element("h3", "", title), body] : [])));
  $("details").scrollTop = 0;
}

// Navigation

function select(span, centred = false) {
  if (!span) return;
  if (!rowOf.has(span)) {
    for (let above = view.above(span); above; above = view.above(above)) folded.delete(above);
    layOut();
  }
  selected = span;
  const tree = $("tree");
  const top = rowOf.get(span).index * ROW_HEIGHT;
  const nearest = Math.min(top, Math.max(tree.scrollTop, top + ROW_HEIGHT - tree.clientHeight));
  tree.scrollTop = centred && nearest !== tree.scrollTop ? top - tree.clientHeight / 2 : nearest;
  showDetails(span);
  draw();
}

function toggle(span) {
  if (!folded.delete(span) && view.below(span).length) folded.add(span);
  layOut();
  select(span);
}

// Restores the selection after the rows have changed. If its row is now hidden, the nearest visible ancestor is selected.
function reselect() {
  layOut();
  let span = selected;
  while (span && !rowOf.has(span)) {
    span = view.above(span) ?? spans[span.kind === "score" ? span.source : span.parent];
  }
  select(span ?? root, true);
}

function find(direction) {
  const wanted = $("find").value.toLowerCase();
  const has = (span) => [span.text, span.inserted, span.answer, errorOf(span), stateOf(span), span.kind === "controller" && span.name,
    span.kind === "tool" && `${span.name} ${span.prompt}`]
    .some((text) => text && text.toLowerCase().includes(wanted));
  const all = wanted ? flatten(() => true) : [];
  const matches = all.filter((row) => has(row.span));
  const from = all.findIndex((row) => row.span === selected);
  const next = direction < 0
    ? matches.findLast((row) => row.index < from) ?? matches.at(-1)
    : matches.find((row) => row.index >= from + direction) ?? matches[0];
  $("found").textContent = next ? `${count(matches.indexOf(next) + 1)} of ${count(matches.length)}` : wanted && "No match";
  select(next?.span, true);
}

$("tree").addEventListener("keydown", (event) => {
  if (!selected || event.altKey || event.ctrlKey || event.metaKey) return;
  const { index, above, last } = rowOf.get(selected);
  const page = Math.floor($("tree").clientHeight / ROW_HEIGHT);
  const go = (to) => select(rows[Math.max(0, Math.min(rows.length - 1, to))].span);
  const action = {
    ArrowDown: () => go(index + 1),
    ArrowUp: () => go(index - 1),
    PageDown: () => go(index + page),
    PageUp: () => go(index - page),
    Home: () => go(0),
    End: () => go(rows.length),
    ArrowRight: () => (last ? go(index + 1) : toggle(selected)),
    ArrowLeft: () => (last ? toggle(selected) : select(above?.span)),
    Enter: () => toggle(selected),
    " ": () => toggle(selected),
  }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
});
$("tree").addEventListener("click", ({ target }) => {
  const row = rows[target.closest(".row")?.dataset.index];
  if (row) (target.matches(".expander") ? toggle : select)(row.span);
});
$("tree").addEventListener("scroll", draw);
window.addEventListener("resize", draw);
$("view").addEventListener("change", () => {
  view = VIEWS[$("view").value];
  folded.clear();
  reselect();
});
$("fold").addEventListener("click", () => {
  if (folded.size) folded.clear();
  else for (const span of spans.slice(1)) if (view.below(span).length) folded.add(span);
  reselect();
});
$("to-winner").addEventListener("click", () => {
  select(winner, true);
  $("tree").focus();
});
$("find").addEventListener("input", () => find(0));
$("find").addEventListener("keydown", (event) => event.key === "Enter" && find(event.shiftKey ? -1 : 1));

showHeader();
$("view").value = "search"; // The browser may have restored another choice after a reload.
layOut();
select(root);

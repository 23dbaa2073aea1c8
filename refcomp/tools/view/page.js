"use strict";
// Names come from the user, so they reach the page only as text nodes.
const byId = (id) => document.getElementById(id);
const { steps, sizes, tables } = JSON.parse(byId("data").textContent);
let current = 0, picked;

function make(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// A set of iterations is [first, last, first, last, ...].
const setAt = (table, cell) => tables[table].sets[tables[table].cells[cell]];
const pairs = (set) => set.flatMap((first, at) => (at % 2 ? [] : [[first, set[at + 1]]]));
const holds = (set, value) => pairs(set).some(([first, last]) => first <= value && value <= last);
const colour = (value) => `hsl(${(212 + value * 137.5) % 360} 62% ${value % 2 ? 62 : 52}%)`;

function spell(set) {
  const runs = pairs(set).map(([first, last]) => (first === last ? first : `${first}–${last}`));
  return runs.slice(0, 6).join(", ") + (runs.length > 6 ? ", …" : "");
}

function drawCode() {
  const lines = steps[current].lines.filter(([mark]) => mark !== "-" || byId("removed").checked);
  byId("code").replaceChildren(...lines.map(([mark, text]) => {
    const parts = text.split(/("(?:\\.|[^"\\])*"|\b(?:def|for|in|with|if|else|while|assert|range|T\.[\w.]+)\b)/);
    const line = make("div", "", ...parts.map((part, at) => (at % 2 && part[0] !== '"' ? make("b", "", part) : part)));
    line.dataset.mark = mark;
    return line;
  }));
  const changed = byId("code").querySelector('[data-mark="+"], [data-mark="-"]');
  byId("code").scrollTop = changed ? changed.offsetTop - 70 : 0;
}

function describe(panel, cell, event) {
  const indices = panel.window.map((side, axis) => {
    const inner = panel.window.slice(axis + 1).reduce((a, b) => a * b, 1);
    return Math.floor(cell / inner) % side;
  });
  const verb = panel.writes ? "written" : "read";
  const who = panel.who.filter(([, table]) => setAt(table, cell).length);
  const head = `${panel.name}[${indices.join(", ") || "()"}] is ${setAt(panel.touched, cell).length ? "" : "not "}${verb}`;
  const tip = byId("tip");
  tip.textContent = [head, ...who.map(([name, table]) => `  ${name} = ${spell(setAt(table, cell))}`)].join("\n");
  tip.hidden = false;
  tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
}

function drawCell(panel, table, cell, only, last) {
  const node = make("i", ""), set = table === undefined ? [] : setAt(table, cell);
  const single = set.length === 2 && set[0] === set[1], every = set.length === 2 && !set[0] && set[1] === last;
  if (only >= 0 ? holds(set, only) : single) node.style.background = colour(only >= 0 ? only : set[0]);
  else if (only >= 0 || !set.length) node.className = setAt(panel.touched, cell).length ? "outside" : "";
  else if (every) node.className = "every";
  else node.style.background = `linear-gradient(135deg, ${colour(set[0])} 50%, ${colour(set.at(-1))} 50%)`;
  node.onmousemove = (event) => describe(panel, cell, event);
  return node;
}

function drawPanel(panel, name, only, last) {
  const table = new Map(panel.who).get(name), sides = panel.window.filter((side) => side > 1);
  const grid = make("div", "grid", ...tables[panel.touched].cells.map((_, at) => drawCell(panel, table, at, only, last)));
  grid.style.gridTemplateColumns = `repeat(${sides.at(-1) ?? 1}, auto)`;
  grid.style.setProperty("--cell", `${Math.min(19, Math.floor(257 / Math.max(1, ...sides)) - 1)}px`);
  grid.onmouseleave = () => (byId("tip").hidden = true);
  const corner = `${panel.window}` === `${panel.shape}` ? "" : `first ${panel.window.join("×")} of `;
  const facts = [corner + (panel.shape.join("×") || "scalar"), ...(panel.scope === "global" ? [] : [panel.scope])];
  const caption = make("figcaption", "", panel.writes ? "writes " : "reads ", make("b", "", panel.name));
  caption.append(make("div", "quiet", facts.join(", ")));
  return make("figure", "", caption, grid, ...panel.doubts.map((doubt) => make("div", "quiet", doubt)));
}

function lastValues() {
  const found = new Map();
  for (const [name, table] of steps[current].panels.flatMap((panel) => panel.who)) {
    found.set(name, Math.max(found.get(name) ?? 0, ...tables[table].sets.map((set) => set.at(-1) ?? 0)));
  }
  return found;
}

function drawPanels() {
  const name = byId("who").value, last = lastValues().get(name) ?? -1;
  byId("only").max = last;
  const only = Number(byId("only").value);
  byId("chosen").textContent = only < 0 ? "all" : only;
  byId("panels").replaceChildren(...steps[current].panels.map((panel) => drawPanel(panel, name, only, last)));
  const key = (text, className, background = "") => {
    const swatch = make("i", className);
    swatch.style.background = background;
    return make("span", "", swatch, text);
  };
  const values = only < 0 ? [...Array(Math.min(last + 1, 8)).keys()] : [only];
  const several = key("several", "", `linear-gradient(135deg, ${colour(0)} 50%, ${colour(1)} 50%)`);
  byId("legend").replaceChildren(
    ...values.map((value, at) => key(at ? `${value}` : `${name} = ${value}`, "", colour(value))),
    ...(only < 0 ? [last >= 8 ? "…" : "", several, key("every one", "every")] : []),
    key(only < 0 ? "outside this loop" : "by others", "outside"),
    key("not touched", "never"),
    ...Object.entries(sizes).map(([size, value]) => make("span", "", `drawn at ${size} = ${value}`)),
  );
}

function show(position) {
  const before = lastValues();
  current = Math.max(0, Math.min(steps.length - 1, position));
  buttons.forEach((button, at) => button.setAttribute("aria-current", at === current));
  byId("title").textContent = steps[current].title;
  const loops = lastValues(), names = [...loops.keys()], varying = names.filter((name) => loops.get(name) > 0);
  const mentioned = steps[current].title.match(/(?:block|thread)Idx\.[xyz]|\b\w+\b(?!\.)/g) ?? [];
  const fresh = varying.filter((name) => !before.has(name));
  const wanted = [...mentioned, picked, "threadIdx.x", ...fresh, byId("who").value, ...varying, ...names];
  byId("who").replaceChildren(...names.map((name) => new Option(name, name)));
  byId("who").value = wanted.find((name) => loops.has(name));
  byId("only").value = -1;
  drawCode();
  drawPanels();
}

const buttons = steps.map((step, position) => {
  const same = position > 0 && step.lines.every(([mark]) => mark === " ");
  const brief = step.title.replace(/^([\w, ]+ = )?sch\./, "");
  const button = make("button", same ? "same" : "", make("span", "", position), make("span", "", brief));
  button.title = step.title + (same ? " (no change)" : "");
  button.onclick = () => show(position);
  byId("steps").append(make("li", "", button));
  return button;
});
byId("removed").onchange = drawCode;
byId("only").oninput = drawPanels;
byId("who").onchange = () => {
  picked = byId("who").value;
  byId("only").value = -1;
  drawPanels();
};
document.onkeydown = (event) => {
  const by = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (!by || event.target.matches("select, input, pre")) return;
  event.preventDefault();
  show(current + by);
  buttons[current].focus();
};
show(0);

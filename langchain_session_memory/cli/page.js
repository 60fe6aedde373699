"use strict";
const PAGE = 500;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

const root = { seq: 0, children: [] };
const nodes = new Map([[0, root]]);
for (const [seq, parent, role, speaker, number, time] of data.nodes) {
  const text = data.texts[number];
  const node = { seq, parent: nodes.get(parent), role, speaker, text, time, children: [] };
  node.parent.children.push(node);
  nodes.set(seq, node);
}
for (let node = nodes.get(data.head); node.parent; node = node.parent) node.parent.chosen = node;

// A string among the children becomes a text node, never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
const text = (content) => element("div", { className: "text" }, content);

function switcher(node) {
  const siblings = node.parent.children;
  const place = siblings.indexOf(node);
  const button = (label, title, other) =>
    element("button", { title, disabled: !other, onclick: () => choose(other) }, label);
  return element("nav", {},
    button("‹", "Previous branch", siblings[place - 1]),
    `${place + 1} / ${siblings.length}`,
    button("›", "Next branch", siblings[place + 1]));
}

function choose(node) {
  node.parent.chosen = node;
  draw(node);
  byId(`node-${node.seq}`).scrollIntoView({ block: "nearest" });
}

function message(node) {
  const header = element("header", {},
    element("b", {}, node.speaker), element("time", {}, new Date(node.time).toLocaleString()));
  if (node.seq === data.head) header.append(element("span", { className: "mark" }, "head"));
  if (node.parent.children.length > 1) header.append(switcher(node));
  return element("article", { id: `node-${node.seq}`, className: node.role }, header, text(node.text));
}

function summary(item, focus) {
  const label = element("summary", {}, `Show the ${item.width} original messages`);
  const originals = element("details", { open: item.originals.includes(focus) }, label);
  const fill = () => {
    if (originals.open && !label.nextSibling) originals.append(list(item.originals, focus));
  };
  originals.ontoggle = fill;
  fill();
  return element("article", { className: "summary" },
    element("b", {}, "summary"), text(item.text), originals);
}

// One page of the items, around `focus` or else at the end, and buttons that bring more.
function list(items, focus, show = (item) => (item.originals ? summary(item, focus) : message(item))) {
  const render = (from, to) => items.slice(from, to).map(show);
  const place = items.findIndex((item) => item === focus || item.originals?.includes(focus));
  let end = Math.min(items.length, place < 0 ? Infinity : place + PAGE / 2);
  let start = Math.max(0, end - PAGE);
  const earlier = element("button", { className: "earlier" });
  const later = element("button", { className: "later" });
  const count = () => {
    Object.assign(earlier, { hidden: !start, textContent: `Show earlier (${start} more)` });
    const left = items.length - end;
    Object.assign(later, { hidden: !left, textContent: `Show later (${left} more)` });
  };
  earlier.onclick = () => {
    const from = Math.max(0, start - PAGE);
    earlier.after(...render(from, start));
    start = from;
    count();
  };
  later.onclick = () => {
    later.before(...render(end, end + PAGE));
    end = Math.min(items.length, end + PAGE);
    count();
  };
  count();
  return element("div", {}, earlier, ...render(start, end), later);
}

function draw(focus) {
  let path = [];
  for (let node = root; (node = node.chosen ?? node.children.at(-1)); ) path.push(node);
  const places = new Map(path.map((node, place) => [node.seq, place]));
  const [widest] = data.summaries
    .filter((item) => places.has(item.last))
    .sort((a, b) => b.width - a.width || b.last - a.last);
  if (widest) {
    const [first, end] = [places.get(widest.first), places.get(widest.last) + 1];
    const folded = { ...widest, originals: path.slice(first, end) };
    path = [...path.slice(0, first), folded, ...path.slice(end)];
  }
  byId("conversation").replaceChildren(list(path, focus));
}

document.title = byId("title").textContent = data.title || data.id;
byId("about").textContent = [`Session ${data.id}`, data.user && `user ${data.user}`,
  `${data.nodes.length} messages on all branches`].filter(Boolean).join(" · ");
for (const block of data.blocks) {
  const label = element("header", {},
    element("b", {}, block.label), element("span", { className: "mark" }, block.scope));
  const shown = element("article", {}, label, text(block.text));
  for (const [key, content] of Object.entries(block.entries)) {
    shown.append(element("details", {}, element("summary", {}, key), text(content)));
  }
  byId("blocks").append(shown);
  byId("blocks").hidden = false;
}
draw(nodes.get(data.head));

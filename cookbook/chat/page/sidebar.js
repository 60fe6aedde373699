// The list of chats, and the search hits that take its place.

import { action, attempt } from "./actions.js";
import { api, chatPath } from "./api.js";
import { showMessage } from "./chat.js";
import {
  announce, byId, byName, confirmed, day, editor, element, field, iconButton, isSubmit, keyed, redraw,
} from "./dom.js";
import { filled, keep, saved, typed } from "./typed.js";

const PAGES = { chats: 50, titles: 5, messages: 20 };
const SPEAKERS = { human: "You", ai: "Assistant", tool: "Tool" };
const [list, search, archivedButton] = [byId("chats"), filled(byId("search")), byId("show-archived")];
let [archived, limits, loads, newest] = [false, { ...PAGES }, 0, 0];
let items = () => [];

const note = (text) => element("li.empty", {}, text);

async function load() {
  const [turn, query, isArchive] = [++loads, search.value.trim(), archived];
  const found = await (query
    ? api("POST", "search", { body: { query, ...limits } })
    : api("GET", "chats", { query: { archived, limit: limits.chats } }));
  if (turn < newest) return;
  newest = turn;
  items = () => (query ? hits(found) : chats(found, isArchive));
  byId("list-title").textContent = query ? "Found" : isArchive ? "Archived chats" : "Chats";
  archivedButton.hidden = Boolean(query);
  archivedButton.ariaPressed = String(isArchive);
  draw();
}

// A read that fails is made up for when the server is back.
export const refreshSidebar = () => load().catch(() => {});

function draw() {
  redraw(list, items());
  for (const link of list.querySelectorAll("a")) {
    link.ariaCurrent = link.hash === location.hash ? "page" : null;
  }
}

function paged(kind, page, drawOne) {
  const onclick = () => {
    limits[kind] = page.items.length + PAGES[kind];
    return load();
  };
  const more = element("li", { place: `more ${kind}` }, element(`button.quiet.more-${kind}`, { onclick }, "Show more"));
  return [...page.items.map(drawOne), page.more && keyed(more, kind, page.items.length)];
}

function chats(page, isArchive) {
  return page.items.length ? paged("chats", page, row) : [note(isArchive ? "Nothing is archived." : "No chats yet.")];
}

function hits({ titles, messages }) {
  const heading = (page, text) => page.items.length > 0 && element("li.kind", {}, text);
  if (!titles.items.length && !messages.items.length) return [note("No title or message matches.")];
  return [
    heading(titles, "In titles"), ...paged("titles", titles, row),
    heading(messages, "In messages"), ...paged("messages", messages, hit),
  ];
}

function hit({ session_id: chatId, node_id: nodeId, title, snippet, message, created_at: time, on_branch: isOn }) {
  const about = [SPEAKERS[message.role], day.format(new Date(time)), !isOn && "another branch"];
  const button = element("button.hit", { onclick: () => showMessage(chatId, nodeId), name: `hit ${nodeId}` },
    element("b", { dir: "auto" }, title || "New chat"),
    element("span", { dir: "auto" }, snippet),
    element("small", {}, about.filter(Boolean).join(" · ")));
  return keyed(element("li", { place: `hit ${nodeId}` }, button), nodeId, title, snippet, about);
}

// A chat is being renamed for as long as a title is kept for it.
function row({ id, title: given, metadata: { archived: isArchived } }) {
  const [title, href, name] = [given || "New chat", `#${encodeURIComponent(id)}`, `title ${id}`];
  const setTitle = (entry) => {
    keep(name, entry);
    draw();
    (byName(name) ?? byName(href)).focus();
    byName(name)?.select();
  };
  const rename = async () => {
    const text = byName(name).value;
    if (text !== title) await api("PATCH", chatPath(id), { body: { title: text } });
    saved(name, text);
    await refreshSidebar();
    byName(href)?.focus();
  };
  const archive = () => api("PATCH", chatPath(id), { body: { archived: !isArchived } }).finally(refreshSidebar);
  const remove = async () => {
    const { message_count: count } = (await api("GET", chatPath(id)).finally(refreshSidebar)).info;
    const text = `Its ${count} ${count === 1 ? "message" : "messages"} and all its other branches will be `
      + "destroyed, with the facts learned from it.";
    if (!(await confirmed("Delete this chat?", text, "Delete", title))) return;
    announce("chatdeleting", id);
    await api("DELETE", chatPath(id), { query: { message_count: count } }).finally(refreshSidebar);
    for (const kept of [...typed.keys()]) if (kept.split(" ")[1] === id) keep(kept, null);
  };
  const item = element("li.chat", { place: href }, typed.has(name)
    ? editor(field("input", name, title, { ariaLabel: "Title" }), "Save", rename, () => setTitle())
    : [
      element("a", { href, title, name: href, dir: "auto" }, title),
      element("span.row-actions", {},
        iconButton("edit", "Rename", () => setTitle({ text: title }), { name: `rename ${href}` }),
        iconButton("archive", isArchived ? "Unarchive" : "Archive", archive, { name: `archive ${href}` }),
        iconButton("trash", "Delete", remove, { name: `delete ${href}` })),
    ]);
  return keyed(item, id, title, isArchived, typed.has(name));
}

let typing;
search.oninput = () => {
  clearTimeout(typing);
  limits = { ...PAGES };
  typing = setTimeout(() => attempt(search, load), 200);
};
search.onkeydown = (event) => {
  if (!isSubmit(event)) return;
  clearTimeout(typing);
  attempt(search, () => load().then(() => list.querySelector("a, .hit")?.focus()));
};
archivedButton.onclick = action(() => {
  [archived, limits] = [archivedButton.ariaPressed !== "true", { ...PAGES }];
  return load();
});
addEventListener("focus", refreshSidebar);

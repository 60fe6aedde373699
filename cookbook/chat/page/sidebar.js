// The list of chats, and the search hits that take its place.

import { api, chatPath } from "./api.js";
import { byId, confirmed, day, element, iconButton, isSubmit, keyed, redraw } from "./dom.js";

const PAGE = 50;
const SPEAKERS = { human: "You", ai: "Assistant", tool: "Tool" };
const [list, search, archivedButton] = [byId("chats"), byId("search"), byId("show-archived")];
let [archived, pages, loads] = [false, 1, 0];

// The rest of the page hears of a renamed or deleted chat, and of a chosen hit, through events.
const announce = (name, detail) => dispatchEvent(new CustomEvent(name, { detail }));
const note = (text) => element("li.empty", {}, text);

export async function loadSidebar() {
  const [turn, query] = [++loads, search.value.trim()];
  const items = await (query ? hits(query) : chats());
  if (turn < loads || list.querySelector("input")) return;
  byId("list-title").textContent = query ? "Found" : archived ? "Archived chats" : "Chats";
  archivedButton.hidden = Boolean(query);
  redraw(list, items);
  for (const link of list.querySelectorAll("a")) {
    link.ariaCurrent = link.hash === location.hash ? "page" : null;
  }
}

async function chats() {
  let [found, page] = [[], []];
  for (let number = 0; number < pages && found.length === number * PAGE; number++) {
    const before = found.length ? { before: found.at(-1).id } : {};
    page = await api("GET", "chats", { query: { archived, limit: PAGE, ...before } });
    found = [...found, ...page];
  }
  if (!found.length) return [note(archived ? "Nothing is archived." : "No chats yet.")];
  const more = element("button.quiet", { name: "more" }, "Show more");
  more.onclick = () => {
    pages++;
    loadSidebar();
  };
  return [...found.map(row), page.length === PAGE && keyed(element("li", {}, more), "more")];
}

function row(info) {
  const [title, href] = [info.title || "New chat", `#${encodeURIComponent(info.id)}`];
  const change = async (method, body) => {
    await api(method, chatPath(info.id), { body });
    announce(method === "DELETE" ? "chatdeleted" : "chatchanged", info.id);
    await loadSidebar();
  };
  const remove = async () => {
    const text = `“${title}” and all its branches will be destroyed, with the facts learned from it.`;
    if (await confirmed("Delete this chat?", text, "Delete")) await change("DELETE");
  };
  const rename = () => {
    const input = element("input", { value: title, maxLength: 200, ariaLabel: "Title" });
    const end = (isKept) => {
      input.onblur = null;
      input.replaceWith(link, tools);
      if (isKept && input.value.trim() && input.value !== title) change("PATCH", { title: input.value });
    };
    input.onblur = () => end(true);
    input.onkeydown = (event) => {
      if (!isSubmit(event) && event.key !== "Escape") return;
      event.preventDefault();
      end(isSubmit(event));
      link.focus();
    };
    item.replaceChildren(input);
    input.focus();
    input.select();
  };
  const link = element("a", { href, title, name: href, dir: "auto" }, title);
  const tools = element("span.row-actions", {},
    iconButton("edit", "Rename", rename, { name: `rename ${href}` }),
    iconButton("archive", archived ? "Unarchive" : "Archive",
      () => change("PATCH", { archived: !archived }), { name: `archive ${href}` }),
    iconButton("trash", "Delete", remove, { name: `delete ${href}` }));
  const item = element("li.chat", {}, link, tools);
  return keyed(item, info.id, title, archived);
}

async function hits(query) {
  const found = await api("GET", "search", { query: { query } });
  if (!found.length) return [note("No message matches.")];
  return found.map((hit) => {
    const about = [SPEAKERS[hit.message.role], day.format(new Date(hit.created_at))];
    if (!hit.on_branch) about.push("another branch");
    const onclick = () => announce("hitchosen", hit);
    const button = element("button.hit", { onclick, name: `hit ${hit.node_id}` },
      element("span", { dir: "auto" }, hit.snippet),
      element("small", {}, about.filter(Boolean).join(" · ")));
    return keyed(element("li", {}, button), hit.node_id, hit.snippet, about);
  });
}

let typing;
search.oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(loadSidebar, 200);
};
search.onkeydown = async (event) => {
  if (!isSubmit(event)) return;
  clearTimeout(typing);
  await loadSidebar();
  list.querySelector(".hit")?.focus();
};
archivedButton.onclick = () => {
  [archived, pages] = [!archived, 1];
  archivedButton.ariaPressed = String(archived);
  loadSidebar();
};

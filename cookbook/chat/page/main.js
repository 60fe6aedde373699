// Joins the parts. The address holds the open chat's id, so that a reload comes back to it.

import { user } from "./api.js";
import { Chat } from "./chat.js";
import { jumpTo, showChat } from "./conversation.js";
import { byId, focusComposer, icon } from "./dom.js";
import { closePanel, refreshMemory } from "./panels.js";
import { loadSidebar } from "./sidebar.js";

let chat;

async function openChat(id) {
  chat?.close();
  chat = new Chat(id);
  let listed;
  chat.addEventListener("change", () => {
    const isStored = !chat.isNew || chat.isFollowing;
    if (isStored) history.replaceState(null, "", `#${encodeURIComponent(chat.id)}`);
    const latest = JSON.stringify([chat.info?.title, chat.isFollowing]);
    if (latest === listed) return;
    listed = latest;
    loadSidebar();
    refreshMemory();
  });
  showChat(chat);
  closePanel();
  showMenu(false);
  focusComposer();
  if (!id) return loadSidebar();
  await chat.open().catch((error) => {
    if (error.status !== 404) throw error;
    history.replaceState(null, "", "#");
    openChat("");
    throw new Error("There is no such chat.");
  });
}

function showMenu(isOpen) {
  byId("menu").ariaExpanded = String(isOpen);
  document.body.classList.toggle("has-menu", isOpen);
}

const route = () => openChat(decodeURIComponent(location.hash.slice(1)));
addEventListener("hashchange", route);
addEventListener("chatchanged", ({ detail }) => detail === chat.id && chat.refresh());
addEventListener("chatdeleted", ({ detail }) => detail === chat.id && (location.hash = ""));
// Erasing a memory also blanks the tool calls that wrote it, on any page that is loaded.
addEventListener("memoryerased", () => chat.isNew || chat.reload());
addEventListener("hitchosen", async ({ detail: hit }) => {
  history.pushState(null, "", `#${encodeURIComponent(hit.session_id)}`);
  await openChat(hit.session_id);
  await chat.reveal(hit.node_id, hit.on_branch);
  jumpTo(hit.node_id);
});

// Every failed request ends here, and its message stays until the next click or key.
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  if (event.reason.name !== "AbortError") byId("problem").textContent = event.reason.message;
});
for (const name of ["click", "keydown"]) {
  addEventListener(name, () => (byId("problem").textContent = ""), { capture: true });
}

addEventListener("keydown", (event) => {
  if (event.defaultPrevented || byId("confirm").open) return;
  if (event.key === "k" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    showMenu(true);
    byId("search").select();
    byId("search").focus();
  } else if (event.key === "Escape") {
    if (!byId("panel").hidden) closePanel();
    else if (byId("sidebar").contains(event.target)) {
      showMenu(false);
      byId("text").focus();
    } else if (chat.isFollowing) chat.stop();
  }
});
byId("menu").onclick = () => {
  showMenu(true);
  byId("new-chat").focus();
};
byId("scrim").onclick = () => showMenu(false);
byId("sidebar").addEventListener("click", (event) => event.target.closest("a") && showMenu(false));

byId("user").value = user;
byId("avatar").textContent = user[0].toUpperCase();
byId("user").onchange = (event) => {
  sessionStorage.setItem("user", event.target.value);
  location.replace(".");
};

for (const holder of document.querySelectorAll("[data-icon]")) holder.prepend(icon(holder.dataset.icon));
route();

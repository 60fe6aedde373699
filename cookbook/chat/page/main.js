// Joins the parts. The address holds the open chat's id, so that a reload comes back to it.

import { tell } from "./actions.js";
import { user } from "./api.js";
import { Chat } from "./chat.js";
import { carryText, composeIn } from "./composer.js";
import { showChat } from "./conversation.js";
import { byId, focusComposer, icon } from "./dom.js";
import { refreshMemory } from "./memory.js";
import { closePanel } from "./panel.js";
import { jumpTo } from "./scrolling.js";
import { refreshSidebar } from "./sidebar.js";

// A message that was searched for is shown with a few of those before it.
const CONTEXT = 10;
let chat, deletedHere;

function openChat(id, start) {
  chat?.close();
  chat = new Chat(id, start);
  let listed;
  let isInAddress = !chat.isNew;
  chat.addEventListener("change", () => {
    // "hashchange" comes a moment late, so the address may already be that of the next chat.
    if (!isInAddress && !chat.isNew) {
      isInAddress = true;
      if (!location.hash) history.replaceState(null, "", `#${encodeURIComponent(chat.id)}`);
    }
    const latest = JSON.stringify([chat.info?.title, chat.isBusy || chat.leaf, chat.isOffline]);
    if (latest === listed) return;
    listed = latest;
    refreshSidebar();
    refreshMemory();
  });
  chat.addEventListener("gone", () => {
    const isExpected = chat.id === deletedHere;
    if (!isExpected) carryText();
    history.replaceState(null, "", "#");
    openChat("");
    if (!isExpected) tell("That chat was deleted, or is not yours.");
  });
  tell("");
  showChat(chat);
  composeIn(chat);
  closePanel();
  showMenu(false);
  focusComposer();
  refreshSidebar();
  chat.follow();
}

function showMenu(isOpen) {
  byId("menu").ariaExpanded = String(isOpen);
  document.body.classList.toggle("has-menu", isOpen);
}

const route = () => openChat(new URLSearchParams(`id=${location.hash.slice(1)}`).get("id"));
addEventListener("hashchange", route);
addEventListener("chatdeleting", ({ detail }) => (deletedHere = detail));
addEventListener("messagechosen", ({ detail: { chatId, nodeId, position } }) => {
  history.pushState(null, "", `#${encodeURIComponent(chatId)}`);
  openChat(chatId, Math.max(position - CONTEXT, 0));
  chat.addEventListener("change", () => jumpTo(nodeId), { once: true });
});

addEventListener("keydown", (event) => {
  if (event.defaultPrevented || event.isComposing || byId("confirm").open) return;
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
    } else if (chat.isBusy) byId("stop").click();
  }
});
byId("menu").onclick = () => {
  showMenu(true);
  byId("new-chat").focus();
};
byId("scrim").onclick = () => showMenu(false);
document.querySelector("main").addEventListener("focusin", () => showMenu(false));
byId("sidebar").addEventListener("click", (event) => {
  if (!event.target.closest("a")) return;
  showMenu(false);
  focusComposer();
});

byId("user").value = user;
byId("avatar").textContent = user[0].toUpperCase();
byId("user").onchange = (event) => {
  sessionStorage.setItem("user", event.target.value);
  location.replace(".");
};

for (const holder of document.querySelectorAll("[data-icon]")) holder.prepend(icon(holder.dataset.icon));
route();

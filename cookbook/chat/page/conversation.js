// The middle of the page: draws the open chat.

import { action } from "./actions.js";
import { byId, confirmed, element, focusComposer, keyed, redraw, textBlock } from "./dom.js";
import { answer, approvalCard, failure, groups, isQuestion, question } from "./messages.js";
import { keepingPlace } from "./scrolling.js";

const ELSEWHERE = "Waiting for the server that began this answer. If it was restarted, the chat is "
  + "free again within half a minute.";
const draft = element("article.answer.draft", {}, textBlock(""));
let chat;

export function showChat(opened) {
  chat = opened;
  const leaves = new Set();
  let [leaf, failed] = ["", undefined];
  chat.addEventListener("change", () => {
    // The page follows new messages, but not a move to another branch or back to an earlier one.
    const hasGrown = !leaves.has(chat.leaf) && chat.nodes.some((node) => node.id === leaf);
    keepingPlace(draw, hasGrown || chat.leaf === leaf);
    if (leaf && chat.failed && !failed) document.querySelector(".failure")?.scrollIntoView({ block: "nearest" });
    [leaf, failed] = [chat.leaf, chat.failed];
    leaves.add(leaf);
  });
  chat.addEventListener("draft", () => draft.textContent === draftText() || keepingPlace(drawDraft, true));
  keepingPlace(draw);
}

function draw() {
  redraw(byId("messages"), groups(chat.nodes).map((nodes, place, all) =>
    isQuestion(nodes[0]) ? question(chat, nodes[0]) : answer(chat, nodes, all[place - 1]?.[0].id)));
  redraw(byId("tail"), tail());
  drawDraft();

  document.title = byId("title").textContent = chat.info?.title || (chat.isNew ? "New chat" : "Chat");
  byId("private").ariaDisabled = String(Boolean(chat.info?.private));
  byId("private").lastChild.textContent = chat.info?.private ? "Private" : "Make private";
  byId("welcome").hidden = !chat.isNew;
  byId("older").hidden = !chat.nodes[0]?.parent_id;
  byId("messages").ariaBusy = String(chat.isBusy);
  byId("offline").textContent = chat.isOffline ? "The server is out of reach. Reconnecting…" : "";
  byId("status").textContent = chat.isBusy ? "Answering" : chat.approval ? "Waiting for approval" : "";
}

function tail() {
  if (chat.isBusy) {
    const words = [chat.isStopping && "Stopping.", chat.elsewhere && ELSEWHERE].filter(Boolean).join(" ");
    return [!chat.elsewhere && draft, words && keyed(element("p.waiting", { role: "status" }, words), words)];
  }
  if (chat.approval) return [keyed(approvalCard(chat), chat.approval)];
  const at = chat.leaf && isQuestion(chat.nodes.at(-1)) ? chat.leaf : null;
  const below = chat.below?.at(-1);
  return [
    chat.failed && !byId("messages").querySelector(".failure") && keyed(failure(), "failure"),
    (at || chat.unfinished) && keyed(element("div.unfinished", { place: "unfinished" },
      "This turn did not finish.",
      element("button", { name: "again", onclick: () => chat.ask({ at }).then(focusComposer) }, "Try again"),
      below && element("button", { onclick: () => chat.switchTo(below) }, "Show the last answer")),
    chat.id, at, below),
  ];
}

// Once the answer is stored, it is the last message, and the draft would repeat it.
const draftText = () => (chat.draft && chat.draft.after === chat.nodes.at(-1)?.message.id ? chat.draft.text : "");

function drawDraft() {
  draft.firstChild.textContent = draftText();
}

byId("private").onclick = action(async () => {
  const text = "No fact will be learned from it, and no other chat will recall it. Its facts so far "
    + "are forgotten, but what you ask the assistant to save is kept. This cannot be undone.";
  if (await confirmed("Make this chat private?", text, "Make private")) await chat.makePrivate();
});

byId("older").onclick = action(() => chat.loadOlder());
new IntersectionObserver(
  (entries) => entries.at(-1).isIntersecting && !byId("older").hidden && byId("older").click(),
  { root: byId("scroller"), rootMargin: "300px" },
).observe(byId("older"));

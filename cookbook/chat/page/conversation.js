// The middle of the page: draws the open chat, and sends what is typed.

import { byId, confirmed, element, focusComposer, isSubmit, keyed, redraw, textBlock } from "./dom.js";
import { answer, approvalCard, groups, isQuestion, question } from "./messages.js";

const [scroller, input] = [byId("scroller"), byId("text")];
const draft = element("article.answer.draft", {}, textBlock(""));
let chat;

export function showChat(opened) {
  chat = opened;
  chat.addEventListener("change", () => keepingPlace(draw));
  chat.addEventListener("draft", () => keepingPlace(drawDraft));
  draw();
}

// A reader at the end stays there as text arrives. Any other keeps looking at the same message.
function keepingPlace(change) {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  const anchor = [...scroller.querySelectorAll("#messages [id]")]
    .find((node) => node.getBoundingClientRect().top >= 0);
  const top = anchor?.getBoundingClientRect().top;
  change();
  const again = anchor && byId(anchor.id);
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
  else if (again) scroller.scrollTop += again.getBoundingClientRect().top - top;
}

function draw() {
  redraw(byId("messages"), groups(chat.nodes).map((nodes, place, all) => {
    if (isQuestion(nodes[0])) return keyed(question(chat, nodes[0]), nodes);
    const asked = all[place - 1]?.[0].id;
    return keyed(answer(chat, nodes, asked), nodes, asked);
  }));
  redraw(byId("tail"), [tail()]);
  drawDraft();

  const isBusy = chat.isFollowing;
  const hadButton = [byId("send"), byId("stop")].includes(document.activeElement);
  document.title = byId("title").textContent = chat.info?.title || (chat.isNew ? "New chat" : "Chat");
  byId("private").ariaDisabled = String(Boolean(chat.info?.private));
  byId("private").lastChild.textContent = chat.info?.private ? "Private" : "Make private";
  byId("welcome").hidden = !chat.isNew || isBusy;
  byId("older").hidden = !chat.hasOlder;
  byId("messages").ariaBusy = String(isBusy);
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
  byId("stop").ariaDisabled = String(chat.isStopping);
  byId("send").disabled = Boolean(chat.approval);
  input.placeholder = chat.approval ? "Approve or reject to go on" : "Send a message";
  byId("status").textContent = isBusy ? "Answering" : chat.approval ? "Waiting for approval" : "";
  if (hadButton) focusComposer();
}

function tail() {
  if (chat.isFollowing) return draft;
  if (chat.approval) return keyed(approvalCard(chat), chat.approval);
  const last = chat.nodes.at(-1);
  const at = last && isQuestion(last) ? last.id : null;
  return (at || chat.unfinished) && element("p.unfinished", {}, "This turn did not finish.",
    element("button", { onclick: () => chat.ask({ at }).then(focusComposer) }, "Try again"));
}

function drawDraft() {
  // Once the answer is stored, it is the last message, and the draft would repeat it.
  const isCurrent = chat.draft.after === chat.nodes.at(-1)?.message.id;
  draft.firstChild.textContent = isCurrent ? chat.draft.text : "";
}

export function jumpTo(nodeId) {
  const found = byId(nodeId);
  if (!found) return;
  scroller.querySelector(".found")?.classList.remove("found");
  Object.assign(found, { open: true, tabIndex: -1 }).classList.add("found");
  found.scrollIntoView({ block: "center" });
  found.focus({ preventScroll: true });
}

async function send(text) {
  if (!text.trim() || chat.isFollowing || chat.approval) return;
  const typed = input.value;
  scroller.scrollTop = scroller.scrollHeight;
  await chat.ask({ text });
  // The text stays in the box until the server has it, so that a refusal loses nothing.
  if (typed === text && input.value.startsWith(typed)) input.value = input.value.slice(typed.length);
  focusComposer();
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send(input.value);
};
input.onkeydown = (event) => {
  if (!isSubmit(event)) return;
  event.preventDefault();
  send(input.value);
};
byId("stop").onclick = () => chat.stop();
byId("private").onclick = async () => {
  const text = "No fact will be learned from it, and no other chat will recall it. Its facts so far "
    + "are forgotten, but what you ask the assistant to save is kept. This cannot be undone.";
  if (chat.info?.private || !(await confirmed("Make this chat private?", text, "Make private"))) return;
  await chat.makePrivate();
};
for (const button of byId("suggestions").children) button.onclick = () => send(button.textContent);

byId("older").onclick = () => chat.loadOlder();
new IntersectionObserver(
  (entries) => entries.at(-1).isIntersecting && chat.hasOlder && chat.loadOlder(),
  { root: scroller, rootMargin: "300px" },
).observe(byId("older"));

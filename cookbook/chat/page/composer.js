// The box to type in, with Send and Stop. Each chat has a text of its own.

import { action } from "./actions.js";
import { Refusal } from "./api.js";
import { byId, focusComposer, isSubmit } from "./dom.js";
import { toEnd } from "./scrolling.js";
import { filled, keep, typed } from "./typed.js";

const input = byId("text");
const NEW = "message ";
const nameOf = ({ isNew, id }) => (isNew ? NEW : `message ${id}`);
let chat;

export function composeIn(opened) {
  chat = opened;
  input.name = nameOf(chat);
  filled(input);
  chat.addEventListener("change", draw);
  draw();
}

// The text goes with the user when a new chat gets its id, or when their chat is deleted elsewhere.
export function carryText(to = NEW) {
  const text = [typed.get(to)?.text, input.value].filter(Boolean).join("\n");
  const from = input.name;
  input.name = to;
  keep(to, { text });
  keep(from, null);
}

function draw() {
  if (input.name !== nameOf(chat)) carryText(nameOf(chat));
  if (!chat.isBusy && document.activeElement === byId("stop")) focusComposer();
  byId("stop").hidden = !chat.isBusy;
  byId("stop").ariaDisabled = String(chat.isStopping);
  byId("send").classList.toggle("primary", !chat.isBusy && !chat.approval);
  input.placeholder = chat.approval ? "Approve or reject to go on" : "Send a message";
}

async function send(text, onTaken) {
  if (!text.trim()) return;
  toEnd();
  if (chat.approval) throw new Refusal("Approve or reject the request first.");
  focusComposer();
  await chat.ask({ text }, onTaken);
}

// The text stays in the box until the server has it, and what was typed after it stays longer.
byId("send").onclick = action(() => {
  const [text, sentIn] = [input.value, chat];
  return send(text, () => {
    const latest = typed.get(nameOf(sentIn))?.text ?? "";
    if (latest.startsWith(text)) keep(nameOf(sentIn), latest !== text && { text: latest.slice(text.length) });
  });
});
input.onkeydown = (event) => {
  if (!isSubmit(event)) return;
  event.preventDefault();
  byId("send").click();
};
byId("stop").onclick = action(() => chat.stop());
for (const button of byId("suggestions").children) button.onclick = action(() => send(button.textContent));

// The panel that shows what is remembered about the user, and lets them correct or erase it.

import { action } from "./actions.js";
import { api } from "./api.js";
import { showMessage } from "./chat.js";
import { byId, byName, confirmed, day, element, field, keyed, textBlock } from "./dom.js";
import { drawPanel, isShowing, openPanel } from "./panel.js";
import { keep, saved, typed } from "./typed.js";

const REFRESH_MS = 2000;
const NOTE = "notes ";
let [known, reads, newest] = [null, 0, 0];

async function read() {
  const turn = ++reads;
  const found = await api("GET", "memory");
  if (turn > newest) [known, newest] = [found, turn];
}

// A read that fails is made up for by the next.
export async function refreshMemory() {
  if (isShowing("Memory")) await read().catch(() => {});
  if (isShowing("Memory")) drawPanel(parts());
}

function parts() {
  const notes = new Map(known.notes.map((note) => [note.key, note.content]));
  // A note that was erased elsewhere stays for as long as there is typed text for it.
  const edited = [...typed.keys()].filter((name) => name.startsWith(NOTE));
  const keys = [...new Set([...notes.keys(), ...edited.map((name) => name.slice(NOTE.length))])];
  return [
    element("p.hint", {}, "What the assistant knows about you in every chat. Other chats can still recall "
      + "what you edit out, but not what you erase. Your own messages stay where you wrote them."),
    element("h3", {}, "Learned from your chats"),
    known.facts.map(factRow),
    !known.facts.length && element("p.hint", {}, "Nothing yet. Try “I live in Oslo”."),
    element("h3", {}, "About you"),
    textEditor("memory", null, known.memory),
    element("h3", {}, "Notes"),
    keys.map((key) => textEditor("notes", key, notes.get(key) ?? "")),
    !keys.length && element("p.hint", {}, "No notes yet."),
  ];
}

function factRow({ id, text, created_at: time, sources: [[chatId, nodeId]] }) {
  const forget = async () => {
    const warning = "No other chat will recall it, unless it is also under About you or in a note. "
      + "An older fact that it replaced counts again. This cannot be undone.";
    if (!(await confirmed("Forget this fact?", warning, "Forget", text))) return;
    await api("DELETE", `facts/${id}`).finally(refreshMemory);
    return "Forgotten.";
  };
  const link = element("a", { href: `#${encodeURIComponent(chatId)}`, onclick: () => showMessage(chatId, nodeId) },
    `Said on ${day.format(new Date(time))}`);
  return keyed(element("div.fact", { place: id }, textBlock(text), link,
    element("button.quiet.forget", { onclick: forget, ariaLabel: `Forget: ${text}` }, "Forget")), id, nodeId);
}

// The typed text, and then the lines that were added elsewhere since the typing began.
function merged({ base, text }, current) {
  const seen = new Set(`${base}\n${text}`.split("\n"));
  return [text, ...current.split("\n").filter((line) => !seen.has(line))].join("\n");
}

// `current` is the text that the server has. A save names the text that the typing began from, and
// an erasure the text that was shown. The server refuses either if it has another.
function textEditor(label, key, current) {
  const [name, title] = [`${label} ${key ?? ""}`, key ?? "About you"];
  const entry = typed.get(name);
  if (entry && [entry.base, current].includes(entry.text)) keep(name, null);
  const hasConflict = typed.has(name) && entry.base !== current;
  const write = (method, body, onDone) =>
    api(method, `memory/${label}`, { body: { key, ...body } }).then(onDone).finally(refreshMemory);

  const save = async () => {
    if (!typed.has(name)) return;
    const { base, text } = typed.get(name);
    await write("PUT", { text, expected: base }, () => {
      if (byName(name)) byName(name).defaultValue = text; // The next read may be slow, or fail.
      saved(name, text);
    });
    return "Saved.";
  };
  const settle = (text) => {
    keep(name, { base: current, text });
    return save();
  };
  const discard = () => {
    keep(name, null);
    byName(name).focus();
    drawPanel(parts());
  };
  const erase = async () => {
    const warning = "Its earlier versions go too, and the facts learned with it. This cannot be undone.";
    if (!(await confirmed(`Erase “${title}”?`, warning, "Erase", current))) return;
    await write("DELETE", { expected: current }, () => keep(name, null));
    return "Erased.";
  };
  const button = (kind, text, onclick) => element(`button.${kind}`, { name: `${kind} ${name}`, onclick }, text);

  const made = element(`div.editor.${label}`, { place: name },
    key && element("h4", {}, key),
    field("textarea", name, current, { ariaLabel: title, placeholder: "Nothing yet." }),
    hasConflict && element("div.conflict", { role: "alert" },
      element("p", {}, `While you were typing, this was ${current ? "changed to:" : "erased."}`),
      element("blockquote.text", { dir: "auto" }, current),
      element("div.choices", {},
        button("mine", "Keep only mine", () => settle(typed.get(name).text)),
        current && button("both", "Keep both", () => settle(merged(typed.get(name), current))))),
    element("div.choices", {},
      button("erase", "Erase", erase), button("discard", "Discard mine", discard), button("primary", "Save", save)));
  return keyed(made, name, current, hasConflict);
}

// Other chats write to the memory too, and facts form a little after a turn.
setInterval(() => document.hidden || refreshMemory(), REFRESH_MS);

byId("open-memory").onclick = action(() => openPanel("Memory", read().then(parts)));

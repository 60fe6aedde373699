// The side panel: what the model saw, or what is remembered about the user.

import { api } from "./api.js";
import { byId, confirmed, day, element, fields, keyed, redraw, textBlock } from "./dom.js";

const PARTS = { system: "System prompt", tools: "Tools", summary: "Summary", messages: "Messages" };
const CHANGES = {
  tools: "the tools changed",
  prompt: "the system prompt changed",
  compaction: "older messages were summarised",
  truncation: "older messages were shortened",
  unload: "a skill was unloaded",
  edit: "a message was edited or erased",
  branch: "it is on another branch",
  model: "the model changed",
};
const FACTS_MS = 2000;
const [panel, body] = [byId("panel"), byId("panel-body")];
const number = (count) => count.toLocaleString();
let opener;
// Responses come in any order, so each is drawn only if no later request has been made.
let [opens, refreshes] = [0, 0];

async function open(title, loading) {
  const turn = ++opens;
  const children = await loading;
  if (turn < opens) return;
  if (!panel.contains(document.activeElement)) opener = document.activeElement;
  byId("panel-title").textContent = title;
  panel.hidden = false;
  redraw(body, children.flat());
  if (!panel.contains(document.activeElement)) body.focus();
}

export function closePanel() {
  opens++;
  const hadFocus = panel.contains(document.activeElement);
  panel.hidden = true;
  if (hadFocus) opener?.focus();
}

// An answer with tool steps took several model calls. `chosen` is the message that one of them wrote.
export function showView(chat, nodes, chosen) {
  const written = nodes.map((node) => node.message).filter((message) => message.role === "ai");
  chosen ??= written.at(-1);
  const tabs = written.length > 1 && element("div.tabs", {}, written.map((message, place) =>
    element("button.quiet", {
      name: `call ${place}`,
      ariaPressed: String(message === chosen),
      onclick: () => showView(chat, nodes, message),
    }, `Call ${place + 1}`)));
  const loading = chat.view(chosen.id).then(viewParts, (error) => {
    if (error.status !== 404) throw error;
    return element("p.hint", {}, "No model call is on record for this message.");
  });
  return open("What the model saw", Promise.all([tabs, loading]));
}

function viewParts({ call, messages, usage }) {
  const total = Object.values(usage).reduce((sum, used) => sum + used.total_tokens, 0);
  return [
    ...(call ? callParts(call) : []),
    element("h3", {}, `The request, ${messages.length} messages`),
    ...messages.map((message) => element("div.sent", {},
      element("span.tag", {}, [message.role, message.name].filter(Boolean).join(" · ")),
      textBlock(message.text),
      message.calls.map((made) => fields({ tool: made.name, ...made.args })))),
    element("p.hint", {}, `This chat has used ${number(total)} tokens, over all its branches.`),
  ];
}

function callParts({ model, usage, tokens, prefix_change: change }) {
  const parts = Object.keys(PARTS).filter((part) => tokens[part]);
  const figure = (label, count) =>
    element("div", {}, element("b", {}, count == null ? "–" : number(count)), label);
  const slice = (part) => {
    const made = element(`span.${part}`, {});
    made.style.flexGrow = tokens[part];
    return made;
  };
  return [
    element("h3", {}, `Tokens, as reported by ${model ?? "the model"}`),
    element("div.figures", {},
      figure("input", usage?.input_tokens),
      figure("cached", usage?.input_token_details?.cache_read),
      figure("output", usage?.output_tokens)),
    element("h3", {}, "Tokens by part, as we count them"),
    element("div.bar", {}, parts.map(slice)),
    element("ul.legend", {}, parts.map((part) => element("li", {},
      element(`span.${part}`, {}), PARTS[part], element("b", {}, number(tokens[part]))))),
    element(change ? "p.prefix.changed" : "p.prefix", {}, change
      ? `This request does not extend the one before it: ${CHANGES[change] ?? change}.`
      : "Nothing that was sent before has changed, so a prompt cache can serve it."),
  ];
}

const showMemory = (status) => open("Memory", memoryParts(status));

// Shows what an answer has written to memory, unless the user is at work in the panel.
export async function refreshMemory() {
  const isFree = () => !panel.hidden && body.querySelector(".memory")
    && !body.querySelector(":focus, .primary:enabled");
  const [turn, opened] = [++refreshes, opens];
  const parts = isFree() && (await memoryParts(body.querySelector(".saved").textContent));
  if (parts && turn === refreshes && opened === opens && isFree()) redraw(body, parts.flat());
}

async function memoryParts(status) {
  const [{ memory, notes }, facts] = await Promise.all([api("GET", "memory"), api("GET", "facts")]);
  return [
    element("p.hint", {}, "What the assistant knows about you in every chat. Erasing also destroys "
      + "earlier versions, and the copies in prompts. What was said in a chat stays there."),
    element("h3", {}, "Learned from your chats"),
    facts.map(factRow),
    !facts.length && element("p.hint", {}, "Nothing yet. Try “I live in Oslo”."),
    element("h3", {}, "About you"),
    memoryEditor("memory", null, memory),
    element("h3", {}, "Notes"),
    notes.map((note) => memoryEditor("notes", note.key, note.content)),
    !notes.length && element("p.hint", {}, "No notes yet."),
    keyed(element("p.saved", { role: "status" }, status), "status", status || ""),
  ];
}

function factRow({ id, text, created_at: time, sources: [[chatId, nodeId]] }) {
  const show = (event) => {
    event.preventDefault();
    const detail = { session_id: chatId, node_id: nodeId, on_branch: true };
    dispatchEvent(new CustomEvent("hitchosen", { detail }));
  };
  const forget = async () => {
    const warning = "No other chat will recall it, unless it is also under About you or in a note. "
      + "An older fact that it replaced counts again. This cannot be undone.";
    if (!(await confirmed(`Forget “${text}”?`, warning, "Forget"))) return;
    await api("DELETE", `facts/${id}`);
    await showMemory("Forgotten.");
    dispatchEvent(new Event("memoryerased"));
  };
  const link = element("a", { href: `#${encodeURIComponent(chatId)}`, onclick: show },
    `Said on ${day.format(new Date(time))}`);
  return keyed(element("div.fact", {}, textBlock(text), link,
    element("button.quiet.forget", { onclick: forget, ariaLabel: `Forget: ${text}` }, "Forget")), id, nodeId);
}

function memoryEditor(label, key, old) {
  const name = key ?? "About you";
  const input = element("textarea", { value: old, ariaLabel: name, placeholder: "Nothing yet." });
  const save = element("button.primary", { disabled: true }, "Save");
  input.oninput = () => (save.disabled = input.value === old || !input.value.trim());
  save.onclick = async () => {
    await api("PUT", `memory/${label}`, { body: { text: input.value, old: old || null, key } });
    await showMemory("Saved.");
  };
  const erase = async () => {
    if (!(await confirmed(`Erase “${name}”?`, "This cannot be undone.", "Erase"))) return;
    await api("DELETE", `memory/${label}`, { query: key ? { key } : {} });
    await showMemory("Erased.");
    dispatchEvent(new Event("memoryerased"));
  };
  const editor = element(`div.editor.${label}`, {}, key && element("h4", {}, key), input,
    element("div.choices", {}, element("button.erase", { onclick: erase }, "Erase"), save));
  return keyed(editor, label, key, old);
}

// Facts form a little after a turn. A look that fails is made up for by the next.
setInterval(() => refreshMemory().catch(() => {}), FACTS_MS);

byId("close-panel").onclick = closePanel;
byId("open-memory").onclick = () => showMemory();

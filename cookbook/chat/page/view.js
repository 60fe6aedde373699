// The panel that shows what the model was sent for an answer.

import { element, fields, textBlock } from "./dom.js";
import { openPanel } from "./panel.js";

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
const number = (count) => count.toLocaleString();

// An answer with tool steps took several model calls. `chosen` is the message that one of them wrote.
export function showView(chat, nodes, chosen) {
  const written = nodes.map((node) => node.message).filter((message) => message.role === "ai");
  chosen ??= written.at(-1);
  const tabs = written.length > 1 && element("div.tabs", { place: "calls" }, written.map((message, place) =>
    element("button.quiet", {
      name: `call ${place}`,
      ariaPressed: String(message === chosen),
      onclick: () => showView(chat, nodes, message),
    }, `Call ${place + 1}`)));
  const loading = chat.view(chosen.id).then(viewParts, (error) => {
    if (error.status !== 404) throw error;
    return element("p.hint", {}, "No model call is on record for this message.");
  });
  return openPanel("What the model saw", loading.then((parts) => [tabs, parts]));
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

// The elements of a conversation: questions, answers with their tool steps, and the approval card.

import { byName, editor, element, field, fields, focusComposer, icon, iconButton, keyed, textBlock } from "./dom.js";
import { keep, saved, typed } from "./typed.js";
import { showView } from "./view.js";

// A question stands alone. All that follows it, up to the next question, is one answer.
export function groups(nodes) {
  const found = [];
  for (const node of nodes) {
    const last = found.at(-1);
    if (last && ![node, last[0]].some(isQuestion)) last.push(node);
    else found.push([node]);
  }
  return found;
}

export const isQuestion = (node) => node.message.role === "human";

function arrows(chat, node) {
  const ids = node.sibling_ids;
  const place = ids.indexOf(node.id);
  const arrow = (side, label, id) => {
    const button = iconButton(side, label, () => {
      button.focus({ preventScroll: true }); // What has the focus stays in place, and Safari gives none.
      return chat.switchTo(id);
    }, { name: `${side} ${node.parent_id}`, ariaDisabled: String(!id) });
    return button;
  };
  return ids.length > 1 && element("span.arrows", {},
    arrow("left", "Previous version", ids[place - 1]),
    `${place + 1}/${ids.length}`,
    arrow("right", "Next version", ids[place + 1]));
}

export const failure = () =>
  element("p.problem.failure", { role: "alert" }, "The assistant could not answer. Try again in a moment.");

// A question is being edited for as long as a text is kept for it.
export function question(chat, node) {
  const { id, text } = node.message;
  const name = `edit ${chat.id} ${id}`;
  const setEdit = (entry) => {
    keep(name, entry);
    chat.changed();
    (byName(name) ?? byName(`open ${name}`)).focus();
    byName(name)?.setSelectionRange(text.length, text.length);
  };
  const send = async () => {
    const edited = byName(name).value;
    await chat.ask({ text: edited, at: node.id }, () => saved(name, edited));
    focusComposer();
  };
  const edit = typed.get(name);
  const article = element("article.question", { ariaLabel: "You", place: node.id },
    // If another tab changes the message meanwhile, its new text shows above the editor.
    edit?.base !== text && element("div.bubble", { id: node.id }, textBlock(text)),
    edit
      ? editor(field("textarea", name, text, { ariaLabel: "Edited message" }), "Send", send, () => setEdit())
      : element("div.actions", {}, arrows(chat, node),
        iconButton("edit", "Edit", () => setEdit({ base: text, text }), { name: `open ${name}` })));
  if (edit?.base === text) article.id = node.id;
  return keyed(article, node, edit?.base);
}

// A tool's result is shown with its call, unless the call is on a page that is not loaded yet.
function step(call, result) {
  return element("details.step", result ? { id: result.id } : {},
    element("summary", {}, icon("right"), call?.name ?? result.message.name ?? "tool"),
    fields({ ...call?.args, ...(result && { result: result.message.text }) }));
}

function part(node, nodes) {
  const { role, text, calls, call_id: callId, stopped } = node.message;
  const after = nodes.slice(nodes.indexOf(node));
  if (role === "tool") {
    const isShown = nodes.some((other) => other.message.calls.some((call) => call.id === callId));
    return !isShown && step(null, node);
  }
  return element("div.part", { id: node.id },
    text && textBlock(text),
    calls.map((call) => step(call, after.find((other) => other.message.call_id === call.id))),
    stopped && element("span.tag", {}, "Stopped"));
}

export function answer(chat, nodes, asked) {
  const last = nodes.findLast((node) => node.message.role === "ai");
  const liked = Boolean(last?.metadata.liked);
  const regenerate = () => chat.ask({ at: asked }).then(focusComposer);
  const hasFailed = Boolean(asked) && chat.failed?.at === asked;
  const article = element("article.answer", { ariaLabel: "Assistant", place: nodes[0].id },
    nodes.map((node) => part(node, nodes)),
    element("div.actions", {},
      nodes.map((node) => arrows(chat, node)),
      asked && iconButton("retry", "Regenerate", regenerate, { name: `regenerate ${asked}` }),
      last && [
        iconButton("like", "Good answer", () => chat.like(last, !liked), {
          name: `like ${last.id}`,
          ariaPressed: String(liked),
        }),
        element("button.quiet.saw", { name: `saw ${last.id}`, onclick: () => showView(chat, nodes) },
          icon("eye"), "What the model saw"),
      ]),
    hasFailed && failure());
  return keyed(article, nodes, asked, hasFailed);
}

export function approvalCard(chat) {
  const { id, value } = chat.approval;
  const decide = (approve) => () => chat.ask({ approval: id, approve }).then(focusComposer);
  return element("section.approval", { ariaLabel: "Approval", place: "approval" },
    value.action_requests.flatMap((action) => [
      element("h3", {}, icon("shield"), `Allow ${action.name}?`),
      fields(action.args),
    ]),
    element("div.choices", {},
      element("button", { name: "reject", onclick: decide(false) }, "Reject"),
      element("button.primary", { name: "approve", onclick: decide(true) }, "Approve")));
}

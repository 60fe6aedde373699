// The elements of a conversation: questions, answers with their tool steps, and the approval card.

import { element, fields, focusComposer, icon, iconButton, isSubmit, textBlock } from "./dom.js";
import { showView } from "./panels.js";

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
  const arrow = (side, label, id) =>
    iconButton(side, label, () => id && chat.switchTo(id), {
      name: `${side} ${node.parent_id}`,
      ariaDisabled: String(!id),
    });
  return ids.length > 1 && element("span.arrows", {},
    arrow("left", "Previous version", ids[place - 1]),
    `${place + 1}/${ids.length}`,
    arrow("right", "Next version", ids[place + 1]));
}

export function question(chat, node) {
  const edit = iconButton("edit", "Edit", () => {
    article.replaceChildren(editor(chat, node, close));
    article.querySelector("textarea").focus();
  });
  const parts = [
    element("div.bubble", { id: node.id }, textBlock(node.message.text)),
    element("div.actions", {}, arrows(chat, node), edit),
  ];
  const article = element("article.question", { ariaLabel: "You" }, parts);
  const close = () => {
    article.replaceChildren(...parts);
    edit.focus();
  };
  return article;
}

function editor(chat, node, close) {
  const input = element("textarea", { value: node.message.text, ariaLabel: "Edited message" });
  const send = async () => {
    if (!input.value.trim()) return;
    await chat.ask({ text: input.value, at: node.id });
    close();
    focusComposer();
  };
  const onkeydown = (event) => {
    if (event.key === "Escape") close();
    else if (isSubmit(event) && event.target === input) send();
    else return;
    event.preventDefault();
  };
  return element("div.editor", { onkeydown }, input,
    element("div.choices", {},
      element("button", { onclick: close }, "Cancel"),
      element("button.primary", { onclick: send }, "Send")));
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
  return element("article.answer", { ariaLabel: "Assistant" },
    nodes.map((node) => part(node, nodes)),
    element("div.actions", {},
      nodes.map((node) => arrows(chat, node)),
      asked && iconButton("retry", "Regenerate", regenerate),
      last && [
        iconButton("like", "Good answer", () => chat.like(last, !liked), {
          name: `like ${last.id}`,
          ariaPressed: String(liked),
        }),
        element("button.quiet.saw", { onclick: () => showView(chat, nodes) },
          icon("eye"), "What the model saw"),
      ]));
}

export function approvalCard(chat) {
  const { id, value } = chat.approval;
  const decide = (approve) => async () => {
    if (chat.isFollowing) return;
    await chat.ask({ approval: id, approve });
    focusComposer();
  };
  return element("section.approval", { ariaLabel: "Approval" },
    value.action_requests.flatMap((action) => [
      element("h3", {}, icon("shield"), `Allow ${action.name}?`),
      fields(action.args),
    ]),
    element("div.choices", {},
      element("button", { name: "reject", onclick: decide(false) }, "Reject"),
      element("button.primary", { name: "approve", onclick: decide(true) }, "Approve")));
}

// The side panel's frame: opening it, closing it, and the focus.

import { action } from "./actions.js";
import { byId, byName, redraw } from "./dom.js";

const [panel, body] = [byId("panel"), byId("panel-body")];
let [opener, opens] = [null, 0];

export const isShowing = (title) => !panel.hidden && byId("panel-title").textContent === title;

export const drawPanel = (children) => redraw(body, children.flat());

// Responses come in any order, so each is drawn only if nothing was opened or closed since.
export async function openPanel(title, loading) {
  const turn = ++opens;
  const children = await loading;
  if (turn < opens) return;
  if (!panel.contains(document.activeElement)) opener = document.activeElement;
  byId("panel-title").textContent = title;
  panel.hidden = false;
  drawPanel(children);
  if (!panel.contains(document.activeElement)) body.focus();
}

export function closePanel() {
  opens++;
  const hadFocus = panel.contains(document.activeElement);
  panel.hidden = true;
  if (hadFocus) (byName(opener?.name) ?? opener)?.focus();
}

byId("close-panel").onclick = action(closePanel);

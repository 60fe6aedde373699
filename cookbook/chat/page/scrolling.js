// Keeps the reader's place in the conversation while it is drawn anew.

import { byId, byName } from "./dom.js";

const NEAR = 40;
const [scroller, messages, spacer] = [byId("scroller"), byId("messages"), byId("spacer")];
const end = () => spacer.offsetTop - scroller.clientHeight;

// Below a short branch, the spacer makes the room that this position needs.
function scrollTo(top) {
  spacer.style.height = `${top > 0 ? Math.max(top - end(), 0) : 0}px`;
  scroller.scrollTop = top;
}

export const toEnd = () => scrollTo(end());

// The control in use stays where it is, or else the first message in sight. With `mayFollow`, a
// reader at the end stays there as the chat grows.
export function keepingPlace(change, mayFollow) {
  const [oldEnd, frame] = [end(), scroller.getBoundingClientRect()];
  const wasAtEnd = scroller.scrollTop > oldEnd - NEAR;
  const anchors = [...messages.querySelectorAll("[name]:focus"), ...messages.querySelectorAll("[id^=node]")]
    .map((anchor) => ({ name: anchor.name, id: anchor.id, box: anchor.getBoundingClientRect() }))
    .filter(({ box }) => box.bottom > frame.top && box.top < frame.bottom);
  change();
  for (const { name, id, box } of anchors) {
    const again = byName(name) ?? byId(id);
    if (!again?.checkVisibility()) continue;
    const top = scroller.scrollTop + again.getBoundingClientRect().top - box.top;
    return scrollTo(mayFollow && wasAtEnd && end() > oldEnd ? Math.max(top, end()) : top);
  }
  if (anchors.length || wasAtEnd) toEnd();
}

// A taller box to type in, or a notice above it, must not cover the last line.
let height = 0;
new ResizeObserver(() => {
  if (scroller.scrollTop + height > spacer.offsetTop - NEAR) scrollTo(Math.max(scroller.scrollTop, end()));
  height = scroller.clientHeight;
}).observe(scroller);

export function jumpTo(nodeId) {
  const found = byId(nodeId);
  if (!found) return;
  Object.assign(found, { open: true, tabIndex: -1 }).classList.add("found");
  found.scrollIntoView({ block: found.offsetHeight > scroller.clientHeight ? "start" : "center" });
  found.focus({ preventScroll: true });
}

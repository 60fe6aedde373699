// The rules for every control: it acts once, and says beside itself how that went.

import { Refusal } from "./api.js";

const notice = document.getElementById("notice");
const underWay = new Set();
let shownAt;

// A control belongs to the elements around it that have `data-place`. These are remembered by name,
// because they may be drawn anew.
function placesOf(control) {
  const place = control?.closest("[data-place]");
  return place ? [place.dataset.place, ...placesOf(place.parentElement)] : ["composer", "panel"];
}
const placeNamed = (name) => document.querySelector(`[data-place="${CSS.escape(name)}"]`);

export function placeNotice() {
  if (!notice.isConnected) placeNamed(shownAt)?.append(notice);
}

// There is one notice, so an old one never stands beside a new one.
export function tell(text, kind = "problem", places = placesOf(null)) {
  notice.remove();
  shownAt = text && places.find((name) => placeNamed(name)?.checkVisibility({ visibilityProperty: true }));
  if (!shownAt) return;
  Object.assign(notice, { textContent: text, className: kind });
  placeNotice();
  notice.scrollIntoView({ block: "nearest" });
}

// `work` may return a word to show, such as "Saved.".
export async function attempt(control, work) {
  const places = placesOf(control);
  tell("");
  try {
    const result = await work();
    if (typeof result === "string") tell(result, "done", places);
  } catch (error) {
    if (!(error instanceof Refusal)) reportError(error);
    tell(error instanceof Refusal ? error.message : "Something went wrong. Reload the page.", "problem", places);
  }
}

// Makes a click handler. A key that stands for a button clicks it, and so comes here too.
export const action = (work) => async (event) => {
  const control = event.currentTarget;
  const name = control.name || control;
  event.preventDefault();
  if (control.ariaDisabled === "true" || underWay.has(name)) return;
  underWay.add(name);
  await attempt(control, work);
  underWay.delete(name);
};

// The second half of a double click, or of a held key, is dropped wherever it lands.
let beganOnControl = false;
function ignore(event) {
  event.preventDefault();
  event.stopImmediatePropagation();
}
addEventListener("mousedown", (event) => {
  if (event.detail < 2) beganOnControl = Boolean(event.target.closest("button, a"));
  else if (beganOnControl) ignore(event);
}, true);
addEventListener("click", (event) => event.detail > 1 && ignore(event), true);
addEventListener("keydown", (event) => {
  if (event.repeat && !event.shiftKey && ["Enter", "Escape"].includes(event.key)) ignore(event);
}, true);

addEventListener("input", () => notice.className === "done" && tell(""));
tell("");

// Building blocks of the page. Nothing here parses markup, so stored text stays text.

import { action, placeNotice } from "./actions.js";
import { filled } from "./typed.js";

export const byId = (id) => document.getElementById(id);
export const byName = (name) => (name ? document.getElementsByName(name)[0] : undefined);

// The parts of the page tell each other of what has happened through events on the window.
export const announce = (name, detail) => dispatchEvent(new CustomEvent(name, { detail }));

const ICONS = {
  archive: "M3 4h18v4H3zM5 8v12h14V8M10 12h4",
  book: "M5 19V5a2 2 0 0 1 2-2h12v14H7a2 2 0 0 0 0 4h12M9 8h6",
  branch: "M7 3v18M17 5v3c0 6-10 3-10 9",
  close: "M6 6l12 12M18 6L6 18",
  edit: "M4 20l1-4L16.5 4.5a2.1 2.1 0 0 1 3 3L8 19zM14 7l3 3",
  eye: "M2 12s4-7 10-7 10 7 10 7-4 7-10 7S2 12 2 12zM9 12a3 3 0 1 0 6 0 3 3 0 1 0-6 0",
  left: "M14 6l-6 6 6 6",
  like: "M7 10v10H3V10zM7 10l4-7c2 0 3 1 3 3l-1 4h6a2 2 0 0 1 2 2l-2 7-1 1H7",
  menu: "M4 7h16M4 12h16M4 17h16",
  plus: "M12 5v14M5 12h14",
  retry: "M20 12a8 8 0 1 1-2.5-5.8L20 9M20 4v5h-5",
  right: "M10 6l6 6-6 6",
  search: "M4 11a7 7 0 1 0 14 0 7 7 0 1 0-14 0M16 16l5 5",
  send: "M12 19V5M6 11l6-6 6 6",
  shield: "M12 3l8 3v6c0 5-4 8-8 9-4-1-8-4-8-9V6zM9 12l2 2 4-4",
  stop: "M7 7h10v10H7z",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13M10 11v5M14 11v5",
};

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.ariaHidden = "true";
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}

// `name` is a tag with its classes, as "div.card". Children that are false or empty are left out.
// `place` names an element in which the controls inside it show their notices.
export function element(name, { onclick, place, ...properties }, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  if (onclick) made.onclick = action(onclick);
  if (place) made.dataset.place = place;
  made.classList.add(...classes);
  made.append(...children.flat(Infinity).filter(Boolean));
  return made;
}

export const day = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });

export const textBlock = (text) => element("div.text", { dir: "auto" }, text);

export const fields = (args) =>
  element("dl", {}, Object.entries(args).flatMap(([name, value]) => [
    element("dt", {}, name),
    element("dd.text", {}, typeof value === "string" ? value : JSON.stringify(value)),
  ]));

export const iconButton = (name, label, onclick, properties = {}) =>
  element("button.icon", { title: label, ariaLabel: label, onclick, ...properties }, icon(name));

// Enter, but not the one that ends a word in an input method or that Shift makes a new line.
export const isSubmit = (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing;

export const field = (tag, name, defaultValue, properties) =>
  filled(element(tag, { name, defaultValue, dir: "auto", ...properties }));

// A field with its buttons. Enter stands for `label`, and Escape for Cancel.
export function editor(input, label, onSubmit, onCancel) {
  const cancel = element("button", { onclick: onCancel }, "Cancel");
  const submit = element("button.primary", { name: `submit ${input.name}`, onclick: onSubmit }, label);
  const onkeydown = (event) => {
    if (event.key === "Escape" && !event.isComposing) cancel.click();
    else if (isSubmit(event) && event.target === input) submit.click();
    else return;
    event.preventDefault();
  };
  return element("div.editor", { onkeydown, place: input.name }, input, element("div.choices", {}, cancel, submit));
}

// On a touch screen the focus would bring up the keyboard, over the answer.
export function focusComposer() {
  if (matchMedia("(hover: hover)").matches) byId("text").focus();
}

export const keyed = (made, ...shown) => Object.assign(made, { key: JSON.stringify(shown) });

// An element stays where it is if a new one has the same `key`, which names all that it shows.
// Taking it out would lose a click or an edit that is under way, and close an open step.
// From an element that is replaced, the focus moves to the new one with the same `name`, or else to
// the child that has taken its place.
export function redraw(parent, children) {
  const focused = document.activeElement;
  const position = [...parent.children].findIndex((child) => child.contains(focused));
  const drawn = new Map([...parent.children].map((child) => [child.key ?? child, child]));
  const wanted = new Set(children.filter(Boolean).map((child) => drawn.get(child.key) ?? child));
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of wanted) {
    if (child === next) next = child.nextSibling;
    else parent.insertBefore(child, next);
  }
  placeNotice();
  if (position < 0 || focused.isConnected) return;
  const again = byName(focused.name)
    ?? Object.assign(parent.children[position] ?? parent.lastElementChild ?? parent, { tabIndex: -1 });
  again.focus({ preventScroll: true });
  again.setSelectionRange?.(focused.selectionStart, focused.selectionEnd);
}

// `quoted` is the text that is at stake.
export function confirmed(title, text, label, quoted = "") {
  const dialog = byId("confirm");
  byId("confirm-title").textContent = title;
  byId("confirm-quoted").textContent = quoted;
  byId("confirm-text").textContent = text;
  byId("confirm-yes").textContent = label;
  byId("confirm-yes").onclick = () => dialog.close("yes");
  byId("confirm-no").onclick = () => dialog.close();
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

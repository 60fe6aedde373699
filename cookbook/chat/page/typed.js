// What is typed into any field is kept under the field's name, until it is saved or given up. So it
// outlives a redraw, another chat, a failed request and a reload.
// Each entry has the `text`, and the `base`: what the field held before the typing began.

import { user } from "./api.js";

const PREFIX = `typed ${user} `;
export const typed = new Map(Object.entries(sessionStorage)
  .filter(([key]) => key.startsWith(PREFIX))
  .map(([key, entry]) => [key.slice(PREFIX.length), JSON.parse(entry)]));

// A field's `defaultValue` is the text that the server has.
export function filled(field) {
  const text = typed.get(field.name)?.text ?? field.defaultValue;
  if (field.value !== text) field.value = text;
  field.classList.toggle("changed", text !== field.defaultValue);
  return field;
}

// With no `entry`, the text is given up.
export function keep(name, entry) {
  if (entry) typed.set(name, entry);
  else typed.delete(name);
  document.getElementsByName(name).forEach(filled);
  sessionStorage.removeItem(PREFIX + name);
  try {
    if (entry) sessionStorage.setItem(PREFIX + name, JSON.stringify(entry));
  } catch {
    // The storage is full, so this text lasts only until a reload.
  }
}

// The server has taken `text`. What was typed while it was on its way stays.
export function saved(name, text) {
  const latest = typed.get(name)?.text ?? text;
  keep(name, latest !== text && { base: text, text: latest });
}

addEventListener("input", ({ target: { name, value, defaultValue } }) => {
  if (name) keep(name, { base: defaultValue, ...typed.get(name), text: value });
}, true);

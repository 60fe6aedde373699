// The chart of model calls. It runs after page.js, in the same script.
const PARTS = ["system", "tools", "summary", "messages"];
const LEGEND = { cached: "cached, as reported", change: "the prefix changed" };
const total = (call) => PARTS.reduce((sum, part) => sum + call.tokens[part], 0);
const cached = (call) => call.usage?.input_token_details?.cache_read ?? 0;
const most = data.calls.reduce((top, call) => Math.max(top, total(call), cached(call)), 1);
const figure = (count) => count.toLocaleString("en");

function patch(part, tokens) {
  const made = element("span", {});
  made.dataset.part = part;
  if (tokens) made.style.height = `${(100 * tokens) / most}%`;
  return made;
}

function described(call) {
  const { usage, prefix_change: change } = call;
  return [
    `${call.id}, for ${{ summary: "a summary", answer: "an answer" }[call.purpose] ?? call.purpose}`,
    call.model,
    new Date(call.created_at).toLocaleString(),
    PARTS.map((part) => `${part} ${figure(call.tokens[part])}`).join(", "),
    usage && `reported: ${figure(usage.input_tokens)} in, ${figure(cached(call))} of them cached, `
      + `${figure(usage.output_tokens)} out`,
    change && `the prefix changed: ${change}`,
  ].filter(Boolean).join(" · ");
}

function chain(end) {
  const links = [];
  for (let link = data.links[end]; link; link = data.links[link[0]]) links.push(link);
  return links.reverse();
}

function showCall(call, button) {
  for (const other of byId("chart").querySelectorAll("[tabindex='0']")) {
    Object.assign(other, { tabIndex: -1, ariaPressed: "false" });
  }
  Object.assign(button, { tabIndex: 0, ariaPressed: "true" }).focus();
  const sent = call.ends.flatMap(chain);
  byId("call").textContent = described(call);
  byId("view").hidden = false;
  byId("view").replaceChildren(list(sent, sent[0], ([, role, speaker, number]) =>
    element("article", { className: role }, element("b", {}, speaker), text(data.texts[number]))));
}

function bar(call, place) {
  const button = element("button", { title: described(call), tabIndex: place ? -1 : 0 },
    ...PARTS.filter((part) => call.tokens[part]).map((part) => patch(part, call.tokens[part])));
  if (cached(call)) button.append(patch("cached", cached(call)));
  if (call.prefix_change) button.append(patch("change"));
  button.onclick = () => showCall(call, button);
  return button;
}

byId("calls").hidden = !data.calls.length;
byId("scale").textContent = `${figure(most)} tokens`;
byId("legend").append(...[...PARTS, "cached", "change"].map((part) =>
  element("span", {}, patch(part), LEGEND[part] ?? part)));
byId("chart").style.setProperty("--gap", data.calls.length < 100 ? "1px" : "0");
data.calls.forEach((call, place) => byId("chart").append(bar(call, place)));
byId("chart").onkeydown = (event) => {
  const { previousSibling: ArrowLeft, nextSibling: ArrowRight } = event.target;
  const { firstChild: Home, lastChild: End } = byId("chart");
  const next = { ArrowLeft, ArrowRight, Home, End }[event.key];
  if (next) event.preventDefault();
  next?.click();
};

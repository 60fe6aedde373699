// Requests to the server, as the user who is chosen in this tab.

export const user = sessionStorage.getItem("user") ?? "ada";

export const chatPath = (id, ...rest) => ["chats", id, ...rest].map(encodeURIComponent).join("/");

export async function request(method, path, { query = {}, body, signal } = {}) {
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
    method,
    signal,
    headers: { "X-User": user, "Content-Type": "application/json" },
    body: body && JSON.stringify(body, (_, value) => value?.toWellFormed?.() ?? value),
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  const message = detail?.[0]?.msg ?? detail ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const api = async (...given) => (await request(...given)).json();

export async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
    const whole = (rest + chunk.value).split("\n");
    rest = whole.pop();
    yield* whole.map((line) => JSON.parse(line));
  }
}

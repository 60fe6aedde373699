// Requests to the server, as the user who is chosen in this tab.

const TIMEOUT_MS = 30_000;

export const user = sessionStorage.getItem("user") ?? "ada";

// An error whose message is meant for the user.
export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const chatPath = (id, ...rest) => ["chats", id, ...rest].map(encodeURIComponent).join("/");

export async function api(method, path, { query = {}, body } = {}) {
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
    method,
    cache: "no-store", // Otherwise a request queues behind another tab's for the same address.
    signal: AbortSignal.timeout(TIMEOUT_MS),
    headers: { "X-User": user, "Content-Type": "application/json" },
    body: body && JSON.stringify(body, (_, value) => value?.toWellFormed?.() ?? value),
  }).catch(() => {
    throw new Refusal("The server did not answer. Try again in a moment.");
  });
  const answer = await response.json().catch(() => undefined);
  if (response.ok && answer !== undefined) return answer;
  throw new Refusal(answer?.detail ?? "Something went wrong on the server. Try again.", response.status);
}

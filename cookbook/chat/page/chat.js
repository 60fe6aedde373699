// The state of the open chat, and everything that changes it. It fires "change", "draft" and "gone".

import { api, chatPath } from "./api.js";
import { announce } from "./dom.js";

const PAGE = 50;
const [SOON_MS, LATER_MS] = [100, 700];
const sleep = (time) => new Promise((resolve) => setTimeout(resolve, time));

// Only the server knows which branch a chat is on by now, so it decides whether to switch.
export async function showMessage(chatId, nodeId) {
  const position = await api("POST", chatPath(chatId, "nodes", nodeId, "show"));
  announce("messagechosen", { chatId, nodeId, position });
}

export class Chat extends EventTarget {
  info = null;
  nodes = [];
  // The text that is being written, and the id of the stored message that it comes after.
  draft = null;
  isOffline = false;
  isStopping = false;
  #isClosed = false;
  #reads = 0;
  #newest = 0;

  // `start` is the position in the branch of the oldest message to show.
  constructor(id, start = Infinity) {
    super();
    Object.assign(this, { id: id || crypto.randomUUID(), isNew: !id, start });
  }

  get isBusy() {
    return this.info?.status === "running";
  }

  get failed() {
    return this.isBusy ? undefined : this.info?.metadata.failed;
  }

  get leaf() {
    return this.nodes.at(-1)?.id ?? "";
  }

  close() {
    this.#isClosed = true;
  }

  changed(name = "change") {
    if (!this.#isClosed) this.dispatchEvent(new Event(name));
  }

  // This one loop brings the words of an answer, what other tabs do, and the server's return.
  async follow() {
    let seen = "";
    // A browser has six connections to a host. So one tab at a time waits on the server for a
    // change, and the others ask again after a pause.
    const look = async (lock) => ({
      hasWaited: Boolean(lock),
      ...(await this.#api("GET", ["changes"], { query: { version: seen, wait: Boolean(lock) } })),
    });
    while (!this.#isClosed) {
      try {
        const { version, draft, hasWaited } = await navigator.locks.request("wait", { ifAvailable: true }, look);
        if (version !== seen || (this.isBusy && !draft)) await this.refresh();
        [seen, this.draft] = [version, draft];
        this.#setOffline(false);
        this.changed("draft");
        await sleep(draft || hasWaited ? SOON_MS : LATER_MS);
      } catch (error) {
        if (error.status === 404) return this.changed("gone");
        seen = "";
        this.#setOffline(true);
        await sleep(LATER_MS);
      }
    }
  }

  // Reads all that is shown again, since an erasure can change any message.
  async refresh() {
    const turn = ++this.#reads;
    const query = this.start < Infinity ? { start: this.start } : {};
    const found = await this.#api("GET", [], { query }).catch((error) => {
      if (error.status !== 404 || !this.isNew) throw error;
    });
    if (!found || turn < this.#newest) return;
    this.#newest = turn;
    Object.assign(this, found, { start: Math.min(this.start, found.start), isNew: false });
    this.isStopping &&= this.isBusy;
    this.changed();
  }

  loadOlder() {
    this.start = Math.max(this.info.message_count - this.nodes.length - PAGE, 0);
    return this.refresh();
  }

  // The server refuses a turn unless the chat still ends as this page shows it.
  ask(body, onTaken) {
    return this.#change("POST", ["answer"], { ...body, after: this.leaf }, onTaken);
  }

  // A run ends at its next token or step, which may take a while.
  async stop() {
    this.isStopping = true;
    this.changed();
    await this.#change("POST", ["stop"]).catch((error) => {
      this.isStopping = false;
      this.changed();
      throw error;
    });
  }

  makePrivate() {
    return this.#change("POST", ["private"]);
  }

  switchTo(nodeId) {
    return this.#change("POST", ["nodes", nodeId, "show"]);
  }

  like(node, liked) {
    return this.#change("PATCH", ["nodes", node.id], { liked });
  }

  view(messageId) {
    return this.#api("GET", ["view"], { query: { message_id: messageId } });
  }

  // The chat is read again after a refusal too, which then shows what is new.
  async #change(method, rest, body, onTaken) {
    await this.#api(method, rest, { body }).then(onTaken).finally(() => this.refresh().catch(() => {}));
  }

  #setOffline(isOffline) {
    if (isOffline === this.isOffline) return;
    this.isOffline = isOffline;
    this.changed();
  }

  #api(method, rest, options) {
    return api(method, chatPath(this.id, ...rest), options);
  }
}

// The state of the open chat, and everything that changes it. It fires "change" and "draft".

import { api, chatPath, lines, request } from "./api.js";

const POLL_MS = 500;

export class Chat extends EventTarget {
  info = null;
  nodes = [];
  approval = null;
  unfinished = false;
  // The text that is being written, and the id of the stored message that it comes after.
  draft = { after: null, text: "" };
  isFollowing = false;
  isStopping = false;
  #closed = new AbortController();
  #reads = 0;

  constructor(id) {
    super();
    this.isNew = !id;
    this.id = id || crypto.randomUUID();
  }

  get hasOlder() {
    return Boolean(this.nodes[0]?.parent_id);
  }

  close() {
    this.#closed.abort();
  }

  async open() {
    await this.refresh();
    if (this.info?.status === "running" && !this.isFollowing) this.#follow(null);
  }

  async refresh() {
    const turn = ++this.#reads;
    const { nodes, ...rest } = await (await this.#request("GET", [])).json();
    if (turn < this.#reads) return; // A later read has newer messages.
    const kept = this.nodes.findIndex((node) => node.id === nodes[0]?.parent_id) + 1;
    Object.assign(this, rest, { nodes: [...this.nodes.slice(0, kept), ...nodes], isNew: false });
    this.#fire("change");
  }

  reload() {
    this.nodes = [];
    return this.refresh();
  }

  // Loads the pages back to a node, after a switch if it is on another branch.
  async reveal(nodeId, isOnBranch) {
    if (!isOnBranch) await this.switchTo(nodeId);
    while (this.hasOlder && !this.nodes.some((node) => node.id === nodeId)) await this.loadOlder(500);
  }

  async loadOlder(limit = 50) {
    const before = this.nodes[0].id;
    const { nodes } = await (await this.#request("GET", [], { query: { before, limit } })).json();
    if (this.nodes[0]?.id !== before) return;
    this.nodes = [...nodes, ...this.nodes];
    this.#fire("change");
  }

  // Resolves when the server has taken the turn. The answer then streams in.
  async ask(body) {
    if (this.isFollowing) throw new Error("Wait for this answer, or stop it.");
    this.isFollowing = true;
    try {
      this.#follow(await this.#request("POST", ["answer"], { body }));
    } catch (error) {
      this.isFollowing = false;
      if (error.status === 409) this.open(); // Another tab has moved the chat on.
      throw error;
    }
  }

  // The run ends at its next token or step, which may take a while.
  async stop() {
    const wasRunning = await (await this.#request("POST", ["stop"])).json();
    this.isStopping = wasRunning && this.isFollowing;
    this.#fire("change");
  }

  async makePrivate() {
    await this.#request("POST", ["private"]);
    await this.refresh();
  }

  async switchTo(nodeId) {
    await this.#request("POST", ["nodes", nodeId, "switch"]);
    await this.refresh();
  }

  async like(node, liked) {
    await this.#request("PATCH", ["nodes", node.id], { body: { liked } });
    // A read since the node was drawn has replaced its object.
    const current = this.nodes.find(({ id }) => id === node.id) ?? node;
    current.metadata = { ...current.metadata, liked };
    this.#fire("change");
  }

  view(messageId) {
    return api("GET", chatPath(this.id, "view"), { query: { message_id: messageId } });
  }

  async #follow(response) {
    let error;
    Object.assign(this, { isFollowing: true, approval: null, draft: { after: null, text: "" } });
    this.#fire("change");
    try {
      do {
        let isHeard = false;
        for await (const line of lines(response ?? (await this.#request("GET", ["answer"])))) {
          isHeard = true;
          if ("error" in line) error = line.error;
          else await this.#add(line);
        }
        // An answer that another server process writes has no stream here.
        if (!isHeard) await new Promise((resolve) => setTimeout(resolve, POLL_MS));
        response = null;
        await this.refresh();
      } while (this.info?.status === "running");
    } finally {
      this.isFollowing = this.isStopping = false;
      this.#fire("change");
    }
    if (error) throw new Error(error);
  }

  async #add({ after, text }) {
    if (after !== this.draft.after) {
      await this.refresh();
      this.draft = { after, text: "" };
    }
    this.draft.text += text;
    this.#fire("draft");
  }

  #request(method, rest, options) {
    return request(method, chatPath(this.id, ...rest), { ...options, signal: this.#closed.signal });
  }

  #fire(name) {
    if (!this.#closed.signal.aborted) this.dispatchEvent(new Event(name));
  }
}

// One model's column: its tokens, and where they part from those of the first column.

import { element } from "./common.js";
import { describeOnDemand } from "./tooltip.js";

const MOVES = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };

export class Answer {
  /** `reference` is the answer to compare with, or null. */
  constructor({ name, colour, isBase }, reference, givesLogits) {
    Object.assign(this, { name, reference, givesLogits });
    this.shortName = isBase ? "the base" : name;
    this.tokens = [];
    this.spans = []; // for each token that is shown, its span; the bytes of a character share one
    this.numShared = 0;
    this.hasParted = false;
    this.hasEnded = false;

    this.verdict = element("p", "verdict quiet", isBase ? "The base model" : "");
    this.text = element("div", "text");
    this.text.dir = "auto";
    this.footer = element("p", "outcome quiet", "Waiting…");
    const header = element("header", "", element("h3", "", name), this.verdict);
    this.node = element("article", "answer card", header, this.text, this.footer);
    this.node.ariaLabel = header.firstChild.title = name;
    this.node.style.setProperty("--model", colour);
    this.text.addEventListener("keydown", (event) => this.#onKey(event));
    this.text.addEventListener("focusin", (event) => this.#setTabStop(event.target));
  }

  add(tokens) {
    for (const token of tokens) {
      this.tokens.push(token);
      if (token.text) this.#showPending();
    }
    if (!tokens.length) return;
    this.first ??= { time: performance.now(), count: this.tokens.length };
    this.lastTime = performance.now();
    this.footer.textContent = this.#figures().join(" · ");
  }

  /** `note` says why the answer is incomplete, if it is. */
  end(note, isError = false) {
    this.hasEnded = true;
    if (this.spans.length < this.tokens.length) this.#showPending();
    this.footer.textContent = [...this.#figures(), note].filter(Boolean).join(" · ");
    this.footer.classList.toggle("error", isError);
  }

  /** Call whenever this answer or its reference has changed. Either may be ahead of the other. */
  compare() {
    const other = this.reference;
    if (!other || this.hasParted) return;
    while (this.numShared < Math.min(this.spans.length, other.spans.length)) {
      const index = this.numShared;
      if (this.tokens[index].id !== other.tokens[index].id) return this.#part(index);
      this.spans[this.numShared++].classList.add("shared");
    }
    if (this.numShared) {
      const isSame = [this, other].every((one) => one.hasEnded && one.tokens.length === this.numShared);
      const extent = isSame ? "" : ` up to token ${this.numShared}`;
      this.verdict.replaceChildren("Same as ", element("bdi", "", other.shortName), extent);
    }
  }

  #part(index) {
    this.hasParted = true;
    const [other, span] = [this.reference, this.spans[index]];
    span.classList.add("parting");
    other.spans[index].classList.add("parted-from");
    for (const [one, rival] of [[this, other], [other, this]]) {
      (one.tokens[index].rivals ??= []).push([rival.shortName, rival.tokens[index]]);
    }
    const name = element("bdi", "", other.shortName);
    const link = element("button", "link", "Parts from ", name, ` at token ${index + 1}`);
    link.addEventListener("click", () => span.focus());
    this.verdict.replaceChildren(link);
  }

  #showPending() {
    const start = this.spans.length;
    const tokens = this.tokens.slice(start);
    const text = tokens.map((token) => token.text).join("");
    const span = element("span", "token", text);
    span.classList.toggle("end", Boolean(tokens.at(-1).isEnd));
    span.classList.toggle("break", text.includes("\n") && !text.trim());
    if (!this.givesLogits) {
      const logprob = tokens.reduce((sum, token) => sum + token.logprob, 0);
      span.style.setProperty("--doubt", (1 - Math.exp(logprob)).toFixed(2));
    }
    span.tabIndex = -1;
    describeOnDemand(span, { tokens, start, givesLogits: this.givesLogits });
    this.spans.push(...tokens.map(() => span));
    this.text.append(span);
    if (!start) this.#setTabStop(span);
  }

  #figures() {
    const count = this.tokens.length;
    if (!count) return [];
    const figures = [`${count} token${count > 1 ? "s" : ""}`];
    const seconds = (this.lastTime - this.first.time) / 1000;
    if (seconds > 0.1) figures.push(`${((count - this.first.count) / seconds).toFixed(1)}/s`);
    return figures;
  }

  // An answer is one stop for Tab, and the arrows move within it.
  #setTabStop(span) {
    if (this.tabStop) this.tabStop.tabIndex = -1;
    (this.tabStop = span).tabIndex = 0;
  }

  #onKey(event) {
    if (!(event.key in MOVES) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const spans = [...this.text.children];
    const index = spans.indexOf(event.target) + MOVES[event.key];
    spans[Math.max(0, Math.min(spans.length - 1, index))].focus();
  }
}

// Shows the probabilities of the token that is under the pointer or has the focus.

import { byId, element } from "./common.js";

const MARGIN = 8;
const tooltip = byId("tooltip");
const subjects = new WeakMap();
let described = null;

/** `subject` is { tokens, start, givesLogits }, where `start` is the first token's index. */
export function describeOnDemand(span, subject) {
  subjects.set(span, subject);
}

/** Returns whether the tooltip was shown. */
export function hideTooltip() {
  const wasShown = !tooltip.hidden;
  described?.removeAttribute("aria-describedby");
  described = null;
  tooltip.hidden = true;
  return wasShown;
}

function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.1 ? "<0.1%" : `${value.toFixed(1)}%`;
}

function tokenName(name) {
  const visible = name.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");
  return element("code", "", element("bdi", "", visible));
}

function describe(token, index, givesLogits) {
  const format = givesLogits ? (logit) => `logit ${logit.toFixed(2)}` : percent;
  const own = token.candidates.findIndex(([name, value]) => name === token.name && value === token.logprob);
  const rows = [[token.name, token.logprob, "chosen"], ...token.candidates.filter((_, i) => i !== own)]
    .sort((a, b) => b[1] - a[1])
    .map(([name, logprob, kind = ""]) => {
      const row = element("p", `candidate ${kind}`, tokenName(name), element("span", "", format(logprob)));
      if (!givesLogits) row.style.setProperty("--share", Math.exp(logprob).toFixed(3));
      return row;
    });
  const chose = (model, name) => ["Here ", element("bdi", "", model), " chose ", tokenName(name)];
  const rivals = (token.rivals ?? []).map(([model, { name, logprob }]) =>
    element("p", "rival quiet", ...chose(model, name), ` at ${format(logprob)}`),
  );
  return element("div", "", element("p", "quiet", `Token ${index + 1}`), ...rows, ...rivals);
}

function show(span) {
  const subject = subjects.get(span);
  if (!subject) return;
  hideTooltip();
  const { tokens, start, givesLogits } = subject;
  tooltip.replaceChildren(...tokens.map((token, i) => describe(token, start + i, givesLogits)));
  tooltip.hidden = false;
  (described = span).setAttribute("aria-describedby", tooltip.id);

  const box = span.getBoundingClientRect();
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const { clientWidth, clientHeight } = document.documentElement;
  const isAbove = box.bottom + MARGIN + height > clientHeight && box.top > height + MARGIN;
  const left = Math.max(MARGIN, Math.min(box.left, clientWidth - width - MARGIN));
  tooltip.style.left = `${scrollX + left}px`;
  tooltip.style.top = `${scrollY + (isAbove ? box.top - MARGIN - height : box.bottom + MARGIN)}px`;
}

for (const type of ["mouseover", "focusin"]) addEventListener(type, (event) => show(event.target));
for (const type of ["mouseout", "focusout"]) {
  addEventListener(type, (event) => event.target === described && hideTooltip());
}

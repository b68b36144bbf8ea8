// The list of models, and which of them are to answer.

import { byId, element } from "./common.js";

const NUM_PICKED_AT_FIRST = 3;
const MAX_LISTED = 12; // beside those that are picked; a filter finds the rest
const NUM_COLOURS = 6;

let models = []; // { name, isBase, isInMemory }, the base first
let picked = null; // name -> index of its colour
const chips = new Map(); // name -> label

const colour = (index) => `var(--colour-${index % NUM_COLOURS})`;

/** The picked models in the list's order, each with its `colour`. */
export function pickedModels() {
  const chosen = models.filter((model) => picked.has(model.name));
  return chosen.map((model) => ({ ...model, colour: colour(picked.get(model.name)) }));
}

export function setModels(listed) {
  models = listed;
  picked ??= new Map(models.slice(0, NUM_PICKED_AT_FIRST).map((model, i) => [model.name, i]));
  render();
}

function toggle(name) {
  if (!picked.delete(name)) {
    const used = new Set(picked.values());
    let index = name === models[0].name ? 0 : 1;
    while (used.has(index)) index++;
    picked.set(name, index);
  }
  render();
}

function chip({ name, isBase, isInMemory }) {
  if (!chips.has(name)) {
    const box = Object.assign(element("input"), { type: "checkbox" });
    box.addEventListener("change", () => toggle(name));
    chips.set(name, element("label", "chip", box, element("bdi", "", name), element("small")));
  }
  const label = chips.get(name);
  label.title = name;
  label.firstChild.checked = picked.has(name);
  label.lastChild.textContent = isBase ? "base" : isInMemory ? "" : "not loaded";
  label.lastChild.hidden = isBase ? name === "base" : isInMemory;
  label.style.setProperty("--model", colour(picked.get(name) ?? 0));
  return label;
}

function render() {
  const [list, filter] = [byId("models"), byId("filter")];
  filter.hidden = models.length <= MAX_LISTED;
  const wanted = filter.hidden ? "" : filter.value.toLowerCase();
  const matches = models.filter((model) => model.name.toLowerCase().includes(wanted));
  const first = new Set(matches.slice(0, MAX_LISTED));
  const hasFocus = (name) => chips.get(name)?.contains(document.activeElement);
  const shown = models.filter((one) => first.has(one) || picked.has(one.name) || hasFocus(one.name));

  // Chips that stay are not moved, since moving one would take the focus from it.
  const labels = shown.map(chip);
  for (const [name, label] of chips) {
    if (!labels.includes(label)) {
      label.remove();
      chips.delete(name);
    }
  }
  labels.forEach((label, i) => list.children[i] === label || list.insertBefore(label, list.children[i]));
  const numUnlisted = matches.filter((model) => !chips.has(model.name)).length;
  byId("unlisted").textContent = numUnlisted ? `and ${numUnlisted} more` : matches.length ? "" : "No match";
}

byId("filter").addEventListener("input", render);
byId("filter").addEventListener("keydown", (event) => event.key === "Enter" && event.preventDefault());

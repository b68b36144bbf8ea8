// Sends one prompt to each picked model, and shows their answers side by side.

import { Answer } from "./answer.js";
import { byId, element } from "./common.js";
import { pickedModels } from "./picker.js";
import { currentStatus, refreshModels, watchServer } from "./server.js";
import { streamAnswer } from "./stream.js";
import { hideTooltip } from "./tooltip.js";

// A browser opens six connections to a server, and the polling needs one.
const MAX_STREAMS = 5;
const DEFAULT_MAX_TOKENS = 128;
const NOTES = { length: "cut off at the limit", abort: "ended by the server" };

let running = null; // the AbortController of the latest run

function readQuestion() {
  return {
    prompt: byId("prompt").value,
    isChat: byId("mode").value === "chat",
    maxLogprobs: currentStatus().max_logprobs,
    sampling: {
      temperature: byId("temperature").valueAsNumber,
      max_tokens: byId("max-tokens").valueAsNumber,
      // With one seed for all, answers part only where their probabilities differ.
      seed: Math.floor(Math.random() * 2 ** 31),
    },
  };
}

async function fill(answer, question, signal, onChange) {
  try {
    let note = "";
    for await (const { tokens, finishReason } of streamAnswer(answer.name, question, signal)) {
      answer.add(tokens);
      note = NOTES[finishReason] ?? "";
      onChange();
    }
    answer.end(note);
  } catch (error) {
    answer.end(signal.aborted ? "stopped" : error.message, !signal.aborted);
  }
  onChange();
}

async function run() {
  running?.abort();
  const own = (running = new AbortController());
  const answers = [];
  for (const model of pickedModels()) {
    answers.push(new Answer(model, answers[0] ?? null, currentStatus().gives_logits));
  }
  hideTooltip();
  byId("answers").replaceChildren(...answers.map((answer) => answer.node));
  if (!answers.length) byId("answers").append(element("p", "error", "Pick at least one model."));
  byId("legend").hidden = !answers.length;
  byId("stop").disabled = false;
  byId("progress").textContent = "Answering";

  const [question, pending] = [readQuestion(), answers.values()];
  const compareAll = () => answers.forEach((answer) => answer.compare());
  const work = async () => {
    for (const answer of pending) await fill(answer, question, own.signal, compareAll);
  };
  await Promise.all(Array.from({ length: MAX_STREAMS }, work));

  if (running !== own) return;
  if (document.activeElement === byId("stop")) byId("prompt").focus();
  byId("stop").disabled = true;
  byId("progress").textContent = "Finished";
  await refreshModels().catch(() => {}); // the polling reports a server that is gone
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  run();
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
});
byId("stop").addEventListener("click", () => running.abort());
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !hideTooltip()) running?.abort();
});

await watchServer();
const { has_chat_template: hasChatTemplate, max_model_len: contextLength, generates, purpose } = currentStatus();
byId("ask").hidden = !generates;
byId("pooling").hidden = generates;
byId("purpose").textContent = purpose;
byId("mode").value = hasChatTemplate ? "chat" : "text";
byId("max-tokens").value = Math.min(DEFAULT_MAX_TOKENS, Math.ceil(contextLength / 2));
document.querySelector("main").hidden = false;
byId("prompt").focus();

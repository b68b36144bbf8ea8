// Streams one model's answer as tokens: { id, text, name, logprob, candidates, isEnd }.
// `text` is what the token adds to the answer, which is empty until a character is complete.

import { request } from "./common.js";

const NUM_CANDIDATES = 5;

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const whole = (pending + read.value).split("\n\n");
    pending = whole.pop();
    for (const data of whole.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection closed before the answer was complete.");
}

// The logprobs cover reasoning and tool calls too, so the text is made from their bytes.
function chatTokens(choice, decoder) {
  return (choice.logprobs?.content ?? []).map((entry) => ({
    text: decoder.decode(new Uint8Array(entry.bytes), { stream: true }),
    name: entry.token,
    logprob: entry.logprob,
    candidates: entry.top_logprobs.map((one) => [one.token, one.logprob]),
  }));
}

// Completions give no bytes, and name part of a character U+FFFD. Names that match either end of
// the chunk's text are kept, and the last token between them gets the rest.
function textsOf(names, text) {
  const texts = names.map(() => "");
  const isWhole = (name) => !name.includes("\ufffd");
  let [first, last] = [0, names.length - 1];
  while (first < last && isWhole(names[first]) && text.startsWith(names[first])) {
    texts[first] = names[first];
    text = text.slice(names[first++].length);
  }
  while (first < last && isWhole(names[last]) && text.endsWith(names[last])) {
    texts[last] = names[last];
    text = text.slice(0, text.length - names[last--].length);
  }
  texts[last] = text;
  return texts;
}

function completionTokens({ logprobs, text }) {
  const texts = textsOf(logprobs.tokens, text);
  return logprobs.tokens.map((name, i) => ({
    text: texts[i],
    name,
    logprob: logprobs.token_logprobs[i],
    candidates: Object.entries(logprobs.top_logprobs[i]),
  }));
}

/** Yields { tokens, finishReason } for each chunk. */
export async function* streamAnswer(model, question, signal) {
  const { prompt, isChat, maxLogprobs, sampling } = question;
  const numCandidates = Math.min(NUM_CANDIDATES, maxLogprobs);
  const fields = isChat
    ? { messages: [{ role: "user", content: prompt }], logprobs: true, top_logprobs: numCandidates }
    : { prompt, logprobs: numCandidates, skip_special_tokens: false, include_stop_str_in_output: true };
  const body = { model, ...fields, ...sampling, stream: true };
  Object.assign(body, { return_token_ids: true, return_tokens_as_token_ids: false });
  const response = await request(isChat ? "v1/chat/completions" : "v1/completions", { body, signal });
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  for await (const { choices: [choice] } of events(response)) {
    if (!choice) continue; // the usage
    const tokens = isChat ? chatTokens(choice, decoder) : completionTokens(choice);
    tokens.forEach((token, i) => (token.id = choice.token_ids[i]));
    if (choice.finish_reason && tokens.length) {
      tokens.at(-1).text += decoder.decode();
      tokens.at(-1).isEnd = choice.finish_reason === "stop";
    }
    yield { tokens, finishReason: choice.finish_reason };
  }
}

// Keeps the page's account of the server current: what is loaded, and its throughput.

import { byId, getJson, notify } from "./common.js";
import { setModels } from "./picker.js";

const POLL_MILLISECONDS = 1000;
const HISTORY_LENGTH = 41;

let status = null;
const rates = new Array(HISTORY_LENGTH).fill(0);

export const currentStatus = () => status;

function size(bytes) {
  const [unit, name] = bytes >= 2 ** 30 ? [2 ** 30, "GiB"] : [2 ** 20, "MiB"];
  return `${(bytes / unit).toLocaleString("en", { maximumSignificantDigits: 3 })} ${name}`;
}

export async function refreshModels() {
  const cards = (await getJson("v1/models")).data;
  const adapters = cards.filter((card) => card.parent !== null); // the others name the base
  setModels([
    { name: cards[0].id, isBase: true },
    ...adapters.map((card) => ({ name: card.id, isInMemory: card.in_memory })),
  ]);
  const numInMemory = adapters.filter((card) => card.in_memory).length;
  byId("model").textContent = cards[0].root;
  byId("facts").textContent = [
    `${status.model_type}, ${size(status.weight_bytes)}`,
    `${status.device}, ${status.kernels} kernels`,
    `${status.max_model_len.toLocaleString("en")}-token context`,
    adapters.length ? `${numInMemory} of ${adapters.length} adapters in memory` : "no adapters",
  ].join(" · ");
}

async function refreshStatus() {
  const earlier = status;
  status = await getJson("page/status");
  if (earlier) {
    const counted = status.generates ? "num_output_tokens" : "num_pooled_tokens";
    const numTokens = status[counted] - earlier[counted];
    rates.shift();
    rates.push(numTokens > 0 ? numTokens / (status.seconds - earlier.seconds) : 0);
  }
  const peak = Math.max(1, ...rates);
  const points = rates.map((rate, i) => `${3 * i},${31 - (30 * rate) / peak}`);
  byId("history").setAttribute("points", points.join(" "));
  byId("throughput").textContent = rates.at(-1).toFixed(rates.at(-1) % 1 && rates.at(-1) < 10 ? 1 : 0);
  const cache = `cache ${Math.round(100 * status.cache_usage)}%`;
  byId("requests").textContent = `${status.num_running} running · ${status.num_waiting} waiting · ${cache}`;
}

/** Polls while the tab is visible. Resolves once the server has first answered. */
export function watchServer() {
  let hasModels = false;
  return new Promise(async (resolve) => {
    addEventListener("focus", () => (hasModels = false));
    for (;;) {
      try {
        if (!document.hidden || !status) {
          await refreshStatus();
          if (!hasModels) await refreshModels();
          hasModels = true;
          notify("");
          resolve();
        }
      } catch (error) {
        hasModels = false;
        notify(`The server cannot be reached: ${error.message}`);
      }
      await new Promise((wake) => setTimeout(wake, POLL_MILLISECONDS));
    }
  });
}

"""Serves one-token completions from transformers and PEFT in float32, for `graft compare`."""

import argparse
import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer


class PeftServer(HTTPServer):
    """Each adapter is served under its folder's name. Requests take turns."""

    request_queue_size = 64

    def __init__(self, port: int, model: Path, adapters: list[Path]) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.model = PeftModel.from_pretrained(base, adapters[0], adapters[0].name)
        for adapter in adapters[1:]:
            self.model.load_adapter(adapter, adapter.name)
        super().__init__(("127.0.0.1", port), Handler)

    def complete(self, model: str, prompt: str, top_k: int) -> object:
        self.model.set_adapter(model)
        token_ids = self.tokenizer.encode(prompt, return_tensors="pt")
        with torch.no_grad():
            top = self.model(token_ids, logits_to_keep=1).logits[0, 0].log_softmax(-1).topk(top_k)
        names = [f"token_id:{token_id}" for token_id in top.indices.tolist()]
        logprobs = {"top_logprobs": [dict(zip(names, top.values.tolist(), strict=True))]}
        return {"choices": [{"logprobs": logprobs}], "usage": {"prompt_tokens": token_ids.numel()}}


class Handler(BaseHTTPRequestHandler):
    server: PeftServer

    def do_GET(self) -> None:
        self.reply({"data": [{"id": name} for name in self.server.model.peft_config]})

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply(self.server.complete(body["model"], body["prompt"], body["logprobs"]))

    def reply(self, value: object) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder of plain weights")
    parser.add_argument("adapters", type=Path, nargs="+")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    PeftServer(args.port, args.model, args.adapters).serve_forever()


if __name__ == "__main__":
    main()

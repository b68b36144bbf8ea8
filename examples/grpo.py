"""Trains a LoRA with TRL's GRPO on rollouts from graft, and checks their logprobs at each version.

Start the server, then run this where torch, peft, trl and graft are installed. It needs no vLLM.

    VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 graft serve \\
        HuggingFaceTB/SmolLM2-135M-Instruct --no-int8-rounding --logprobs-mode processed_logprobs
    graft as-vllm examples/grpo.py
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The sky is", "My favourite food is", "Once upon a time", "A good dog is"]
NUM_ROLLOUTS = 4


@dataclass(frozen=True)
class Comparison:
    """The largest distances of graft's logprobs from the trainer's, on one step's rollouts."""

    name: str
    version: str
    num_tokens: int
    distance: float
    stale_distance: float | None  # had graft still served the version before


def share_of_e(completions: list[str], **_: object) -> list[float]:
    return [text.count("e") / max(1, len(text)) for text in completions]


class CheckedTrainer(GRPOTrainer):
    """Training is TRL's own. This only looks at each batch of rollouts."""

    def __init__(self, server: httpx.Client, **arguments: Any) -> None:  # noqa: ANN401
        super().__init__(**arguments)
        self.server = server
        self.comparisons: list[Comparison] = []

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        batch: dict[str, Any] = super()._generate_and_score_completions(inputs)
        mask = batch["completion_mask"].bool()
        own, served = self._own_logprobs(batch)[mask], batch["sampling_per_token_logps"][mask]
        name = self.vllm_generation.lora_name
        stale = self._score(self.comparisons[-1].name, batch) if self.comparisons else None
        self.comparisons.append(
            Comparison(
                name,
                self.server.get(f"/v1/models/{name}").json()["version"],
                len(own),
                (served - own).abs().max().item(),
                None if stale is None else (stale - own.cpu()).abs().max().item(),
            )
        )
        return batch

    @torch.no_grad()
    def _own_logprobs(self, batch: dict[str, Any]) -> torch.Tensor:
        ids, mask = (
            torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], dim=1)
            for part in ("ids", "mask")
        )
        length = batch["completion_ids"].shape[1]
        return self._get_per_token_logps_and_entropies(self.model, ids, mask, length)[0]

    def _score(self, name: str, batch: dict[str, Any]) -> torch.Tensor:
        """graft's logprobs of the rollouts under a version that TRL has unloaded."""
        client = self.vllm_generation.vllm_client
        client.load_lora_adapter("stale", str(Path(self.args.output_dir, ".vllm_lora", name)))
        values = []
        for row in range(len(batch["prompt_ids"])):
            prompt, rollout = (
                batch[f"{part}_ids"][row][batch[f"{part}_mask"][row].bool()].tolist()
                for part in ("prompt", "completion")
            )
            body = {"prompt": prompt + rollout, "echo": True, "logprobs": 0, "max_tokens": 0}
            reply = self.server.post("/v1/completions", json=body | {"model": "stale"})
            logprobs = reply.raise_for_status().json()["choices"][0]["logprobs"]
            values += logprobs["token_logprobs"][len(prompt) :]
        client.unload_lora_adapter("stale")
        return torch.tensor(values)


def train(server: httpx.Client, num_steps: int, folder: str) -> list[Comparison]:
    config = GRPOConfig(
        folder,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=str(server.base_url).rstrip("/"),
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        max_steps=num_steps,
        learning_rate=1e-3,
        per_device_train_batch_size=NUM_ROLLOUTS,
        num_generations=NUM_ROLLOUTS,
        max_completion_length=12,
        save_strategy="no",
        report_to="none",
    )
    trainer = CheckedTrainer(
        server,
        model=MODEL,
        args=config,
        reward_funcs=share_of_e,
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        peft_config=LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"),
    )
    trainer.train()
    return trainer.comparisons


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a LoRA with GRPO against graft serve.")
    parser.add_argument("--server", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=3)
    # The trainer computes in float32, and the server keeps its keys and values in 16 bits.
    parser.add_argument("--tolerance", type=float, default=0.01)
    args = parser.parse_args()
    with (
        httpx.Client(base_url=args.server, timeout=600) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        comparisons = train(server, args.steps, folder)

    print(f"\n{'adapter':<16}{'version':<10}{'tokens':>6}{'distance':>10}{'if stale':>10}")
    for one in comparisons:
        stale = "" if one.stale_distance is None else f"{one.stale_distance:.1e}"
        print(f"{one.name:<16}{one.version[:8]:<10}{one.num_tokens:>6}", end="")
        print(f"{one.distance:>10.1e}{stale:>10}")
    if not all(one.distance <= args.tolerance for one in comparisons):
        sys.exit(f"graft's logprobs differ from the trainer's by over {args.tolerance}.")


if __name__ == "__main__":
    main()

"""Asks a model and two adapters one question in a single batch, without a server."""

from pathlib import Path

from graft import LLM, LoRARequest, SamplingParams

ADAPTERS = Path(__file__).resolve().parent / "adapters"


def main() -> None:
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", quantization="int8")
    adapters = [
        None,
        LoRARequest("pirate", 1, ADAPTERS / "pirate"),
        LoRARequest("json", 2, ADAPTERS / "json"),
    ]
    conversation = [{"role": "user", "content": "Why is the sky blue?"}]
    params = SamplingParams(temperature=0, max_tokens=64)
    for output in llm.chat([conversation] * len(adapters), params, lora_request=adapters):
        name = output.lora_request.lora_name if output.lora_request else "base"
        print(f"{name}: {output.outputs[0].text}")


if __name__ == "__main__":
    main()

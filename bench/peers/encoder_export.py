"""Exports a BERT for ONNX Runtime and OpenVINO, in float32 and int8, in the peers' environment.

usage: python -m bench.peers.encoder_export MODEL TEXTS_JSON FOLDER
"""

import json
import sys
from pathlib import Path

import nncf
import openvino
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from transformers import AutoModel, AutoTokenizer

INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
CALIBRATION_TEXTS = 32


def export_for_onnx_runtime(model: str, example: dict[str, torch.Tensor], folder: Path) -> None:
    # The optimizer recognizes attention only in its eager form.
    network = AutoModel.from_pretrained(model, attn_implementation="eager", return_dict=False)
    plain, fused = str(folder / "plain.onnx"), str(folder / "float32.onnx")
    axes = {name: {0: "batch", 1: "tokens"} for name in INPUTS}
    arguments = tuple(example[name] for name in INPUTS)
    torch.onnx.export(
        network, arguments, plain, input_names=INPUTS, dynamic_axes=axes, dynamo=False
    )
    optimized = optimize_model(plain, "bert")
    if optimized.get_fused_operator_statistics()["Attention"] != network.config.num_hidden_layers:
        sys.exit("error: ONNX Runtime did not fuse the attention. Export with transformers 4.52.")
    optimized.save_model_to_file(fused)
    quantize_dynamic(
        fused,
        folder / "int8.onnx",
        op_types_to_quantize=["MatMul", "Attention"],
        per_channel=True,
        extra_options={"DefaultTensorType": 1},  # float32, for the fused operators' outputs
    )


def export_for_openvino(model: str, samples: list[dict[str, torch.Tensor]], folder: Path) -> None:
    network = AutoModel.from_pretrained(model, return_dict=False)
    converted = openvino.convert_model(
        network, example_input=samples[0], input={name: [-1, -1] for name in INPUTS}
    )
    versions = {
        "float32": converted,
        "int8": nncf.compress_weights(converted.clone()),
        "int8-static": nncf.quantize(
            converted, nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER
        ),
    }
    for name, version in versions.items():
        openvino.save_model(version, folder / f"{name}.xml", compress_to_fp16=False)


def main() -> None:
    model, texts_file, folder = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    texts = json.loads(texts_file.read_text())[:CALIBRATION_TEXTS]
    tokenizer = AutoTokenizer.from_pretrained(model)
    samples = [
        dict(tokenizer(texts[first : first + 2], padding=True, return_tensors="pt"))
        for first in range(0, len(texts), 2)
    ]
    export_for_onnx_runtime(model, samples[0], folder)
    export_for_openvino(model, samples, folder)


if __name__ == "__main__":
    main()

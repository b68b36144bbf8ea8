"""Writes a model with random weights, for timing only. Llama's comes with eight adapters."""

import argparse
from pathlib import Path

import checkpoints
import openvino_model
import shape
from qwen_shapes import SHAPES
from vocabulary import make_vocabulary

from graft.bench.adapters import write_adapter
from graft.bench.servers import adapter_name


def exporter(arguments: argparse.Namespace) -> Path:
    return Path(arguments.openvino.absolute().parent, "optimum-cli")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write")
    parser.add_argument("--shape", choices=[shape.NAME, *SHAPES], default=shape.NAME)
    parser.add_argument("--formats", nargs="*", choices=checkpoints.FORMATS, default=["awq"])
    parser.add_argument("--peer", type=Path, help="llama.cpp's binaries: also write GGUF files")
    parser.add_argument("--peer-types", nargs="+", default=["Q4_0", "Q4_K_M", "Q8_0"])
    parser.add_argument(
        "--openvino", type=Path, help="the Python of an environment with optimum-intel: also export"
    )
    arguments = parser.parse_args()
    needs_quantizer = arguments.peer and arguments.shape == shape.NAME
    if needs_quantizer and not (arguments.peer / "llama-quantize").is_file():
        parser.error(f"--peer: {arguments.peer} holds no llama-quantize")
    if arguments.openvino and arguments.shape != shape.NAME:
        parser.error(f"--openvino exports only {shape.NAME}")
    if arguments.openvino and not exporter(arguments).is_file():
        parser.error(f"--openvino: {exporter(arguments)} is missing. Install optimum-intel there.")
    return arguments


def write_qwen(arguments: argparse.Namespace) -> None:
    model, folder = SHAPES[arguments.shape], arguments.folder / arguments.shape
    vocabulary = make_vocabulary(model.config["vocab_size"])
    print(f"Writing {folder}", flush=True)
    checkpoints.write_coded_checkpoint(folder / "w4a16", model, vocabulary)
    if arguments.peer:
        import peer_models  # only this needs the gguf package

        peer_models.write_coded_model(folder / "Q4_0.gguf", model, vocabulary)


def write_llama(arguments: argparse.Namespace) -> None:
    folder: Path = arguments.folder
    vocabulary = make_vocabulary(shape.VOCAB_SIZE)
    for name in arguments.formats:
        print(f"Writing {folder / name}", flush=True)
        checkpoints.write_checkpoint(folder / name, checkpoints.FORMATS[name], vocabulary)
    for index in range(shape.NUM_ADAPTERS):
        write_adapter(folder / adapter_name(index), shape.lora_factors(index))
    if arguments.peer:
        import peer_models  # only this needs the gguf package

        print(f"Writing {', '.join(arguments.peer_types)} for llama.cpp", flush=True)
        for index in range(shape.NUM_ADAPTERS):
            peer_models.write_adapter(folder / f"{adapter_name(index)}.gguf", index)
        peer_models.write_models(folder, arguments.peer, arguments.peer_types, vocabulary)
    if arguments.openvino:
        print(f"Writing {folder / openvino_model.FOLDER}", flush=True)
        openvino_model.write_model(folder, exporter(arguments), vocabulary)


def main() -> None:
    arguments = parse_arguments()
    (write_qwen if arguments.shape in SHAPES else write_llama)(arguments)


if __name__ == "__main__":
    main()

"""Writes a model with random weights, for timing only. Llama's comes with eight adapters."""

import argparse
from pathlib import Path

from bench.models import checkpoints
from bench.models.llama import LLAMA_1B, NUM_ADAPTERS
from bench.models.shapes import SHAPES
from bench.models.vocabulary import make_vocabulary
from bench.peers import openvino_model
from graft.commands.bench.adapters import write_adapter
from graft.commands.bench.servers import adapter_name


def exporter(arguments: argparse.Namespace) -> Path:
    return Path(arguments.openvino.absolute().parent, "optimum-cli")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write")
    parser.add_argument("--shape", choices=[LLAMA_1B.name, *SHAPES], default=LLAMA_1B.name)
    parser.add_argument("--formats", nargs="*", choices=checkpoints.FORMATS, default=["awq"])
    parser.add_argument("--peer", type=Path, help="llama.cpp's binaries: also write GGUF files")
    parser.add_argument("--peer-types", nargs="+", default=["Q4_0", "Q4_K_M", "Q8_0"])
    parser.add_argument(
        "--openvino", type=Path, help="the Python of an environment with optimum-intel: also export"
    )
    arguments = parser.parse_args()
    needs_quantizer = arguments.peer and arguments.shape == LLAMA_1B.name
    if needs_quantizer and not (arguments.peer / "llama-quantize").is_file():
        parser.error(f"--peer: {arguments.peer} holds no llama-quantize")
    if arguments.openvino and arguments.shape != LLAMA_1B.name:
        parser.error(f"--openvino exports only {LLAMA_1B.name}")
    if arguments.openvino and not exporter(arguments).is_file():
        parser.error(f"--openvino: {exporter(arguments)} is missing. Install optimum-intel there.")
    return arguments


def write_coded(arguments: argparse.Namespace) -> None:
    model, folder = SHAPES[arguments.shape], arguments.folder / arguments.shape
    vocabulary = make_vocabulary(model.config["vocab_size"])
    print(f"Writing {folder}", flush=True)
    checkpoints.write_coded_checkpoint(folder / model.format, model, vocabulary)
    if arguments.peer:
        from bench.models import gguf_files  # only this needs the gguf package

        gguf_files.write_coded_model(folder / f"{model.gguf_type}.gguf", model, vocabulary)


def write_llama(arguments: argparse.Namespace) -> None:
    folder: Path = arguments.folder
    vocabulary = make_vocabulary(LLAMA_1B.vocab_size)
    for name in arguments.formats:
        print(f"Writing {folder / name}", flush=True)
        checkpoints.write_checkpoint(folder / name, LLAMA_1B, checkpoints.FORMATS[name], vocabulary)
    for index in range(NUM_ADAPTERS):
        write_adapter(folder / adapter_name(index), LLAMA_1B.lora_factors(index))
    if arguments.peer:
        from bench.models import gguf_files  # only this needs the gguf package

        print(f"Writing {', '.join(arguments.peer_types)} for llama.cpp", flush=True)
        for index in range(NUM_ADAPTERS):
            gguf_files.write_adapter(folder / f"{adapter_name(index)}.gguf", index)
        gguf_files.write_models(folder, arguments.peer, arguments.peer_types, vocabulary)
    if arguments.openvino:
        print(f"Writing {folder / openvino_model.FOLDER}", flush=True)
        openvino_model.write_model(folder, exporter(arguments), vocabulary)


def main() -> None:
    arguments = parse_arguments()
    (write_coded if arguments.shape in SHAPES else write_llama)(arguments)


if __name__ == "__main__":
    main()

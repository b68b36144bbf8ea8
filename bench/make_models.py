"""Writes a random-weight model of Llama-3.2-1B's shape and eight adapters, for timing only."""

import argparse
from pathlib import Path

import checkpoints
import shape
from vocabulary import make_vocabulary


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write")
    parser.add_argument("--formats", nargs="*", choices=checkpoints.FORMATS, default=["awq"])
    parser.add_argument("--peer", type=Path, help="llama.cpp's binaries: also write GGUF files")
    parser.add_argument("--peer-types", nargs="+", default=["Q4_0", "Q4_K_M", "Q8_0"])
    arguments = parser.parse_args()
    if arguments.peer and not (arguments.peer / "llama-quantize").is_file():
        parser.error(f"--peer: {arguments.peer} holds no llama-quantize")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    folder: Path = arguments.folder
    vocabulary = make_vocabulary()
    for name in arguments.formats:
        print(f"Writing {folder / name}", flush=True)
        checkpoints.write_checkpoint(folder / name, checkpoints.FORMATS[name], vocabulary)
    for index in range(shape.NUM_ADAPTERS):
        checkpoints.write_adapter(folder / shape.adapter_name(index), index)
    if arguments.peer:
        import peer_models  # only this needs the gguf package

        print(f"Writing {', '.join(arguments.peer_types)} for llama.cpp", flush=True)
        for index in range(shape.NUM_ADAPTERS):
            peer_models.write_adapter(folder / f"{shape.adapter_name(index)}.gguf", index)
        peer_models.write_models(folder, arguments.peer, arguments.peer_types, vocabulary)


if __name__ == "__main__":
    main()

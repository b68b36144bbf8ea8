"""`python -m graft.entrypoints.openai.api_server --model MODEL` is `graft serve MODEL`."""

import sys

from graft.commands.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))

from graft.commands.main import main

__all__ = ["main"]

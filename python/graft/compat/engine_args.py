from graft.args.engine import EngineArgs

__all__ = ["EngineArgs"]

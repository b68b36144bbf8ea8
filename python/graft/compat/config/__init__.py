from graft.types.pooling_params import PoolerConfig

__all__ = ["PoolerConfig"]

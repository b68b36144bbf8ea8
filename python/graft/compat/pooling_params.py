from graft.types.pooling_params import PoolingParams

__all__ = ["PoolingParams"]

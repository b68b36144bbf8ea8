from graft.types.pooling_params import POOLING_TASKS, PoolingTask

__all__ = ["POOLING_TASKS", "PoolingTask"]

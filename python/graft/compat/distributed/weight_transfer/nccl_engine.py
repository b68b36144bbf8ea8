"""TRL imports these even when it sends only adapters."""

from graft.library.weight_updates import refused

NCCLTrainerSendWeightsArgs = refused("NCCLTrainerSendWeightsArgs")


class NCCLWeightTransferEngine:
    trainer_init = refused("NCCLWeightTransferEngine.trainer_init")
    trainer_send_weights = refused("NCCLWeightTransferEngine.trainer_send_weights")

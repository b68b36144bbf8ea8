"""What an LLM shares with its `llm_engine`."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping

from graft.adapters.residency import Lease
from graft.args.engine import EngineArgs
from graft.errors import EngineStoppedError
from graft.library.lora_registry import LoRARegistry
from graft.runtime.dispatcher import Dispatcher
from graft.runtime.loading import load_model
from graft.runtime.model import Model
from graft.types.lora_request import AnyLoRA

# Ctrl-C is handled only between polls, so each poll is short.
_POLL_SECONDS = 0.05


class Session:
    """Hold the lock to poll, or to use the dispatcher."""

    def __init__(self, engine_args: EngineArgs) -> None:
        self.model = load_model(engine_args)
        self.dispatcher = Dispatcher(self.model.engine)
        self.loras = LoRARegistry(self.model.adapters)
        self.lock = threading.RLock()
        # By request id, in order: what starts a request whose adapter exceeds the budget for now.
        # It returns False while there is still no room.
        self.waiting: dict[str, Callable[[], bool]] = {}
        self._request_counter = itertools.count()

    def request_ids(self, count: int) -> list[str]:
        return [str(next(self._request_counter)) for _ in range(count)]

    def check_health(self) -> None:
        """Call it before locking: after a fork, the lock may never be released."""
        if failure := self.model.engine.failure():
            raise EngineStoppedError(failure)

    def poll(self, *, waits: bool = True) -> None:
        self.dispatcher.poll(_POLL_SECONDS if waits else 0.0)
        self.check_health()
        while self.waiting:
            request_id = next(iter(self.waiting))
            if not self.waiting[request_id]():
                break
            del self.waiting[request_id]

    def wait_for_room(self, lease: Lease) -> None:
        """Polls meanwhile, since open requests give up their adapters only then."""
        while not lease.is_admitted:
            with self.lock:
                self.model.activity.require_running()
                self.poll()

    def run_in_rounds(
        self,
        loras: Iterable[AnyLoRA | None],
        run_round: Callable[[Mapping[AnyLoRA | None, Model]], None],
    ) -> None:
        """Calls `run_round` under the lock, each time with as many adapters as the budget holds."""
        self.check_health()
        pending = list(dict.fromkeys(loras))
        with self.lock:
            self.model.activity.require_running()
            while pending:
                with contextlib.ExitStack() as leases:
                    models = self._lease_what_fits(pending, leases)
                    run_round(models)
                del pending[: len(models)]

    def _lease_what_fits(
        self, loras: list[AnyLoRA | None], leases: contextlib.ExitStack
    ) -> dict[AnyLoRA | None, Model]:
        models: dict[AnyLoRA | None, Model] = {}
        for lora in loras:
            if lora is None:
                models[lora] = self.model
                continue
            lease = leases.enter_context(self.loras.lease(lora))
            if models and not lease.is_admitted:
                lease.release()
                break
            self.wait_for_room(lease)
            models[lora] = self.model.with_adapter(lease)
        return models

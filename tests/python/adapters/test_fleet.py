import gc
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from made_adapters import (
    PROMPT,
    QV,
    R8,
    R64,
    WEIGHTS,
    answer,
    ask,
    body_for,
    cards,
    in_memory,
    load,
    unload,
    updatable_server,
    variant,
)
from support import (
    ADAPTERS,
    BLOCKING,
    BY_PRIORITY,
    ENDLESS,
    LLAMA,
    PATIENCE_SECONDS,
    Server,
    edited_copy,
    open_request,
    stream_events,
    wait_until,
    wait_until_idle,
)

from graft import LLM, AdapterError, LoRARequest, OptionError, SamplingParams
from graft.adapters.loader import Source


@pytest.fixture(scope="module")
def cold():
    """The answer of an adapter's folder on a server that caches and evicts nothing."""
    with updatable_server("--no-enable-prefix-caching") as server:

        def cold_answer(folder):
            assert load(server, "it", folder, load_inplace=True).status_code == 200
            return answer(server, "it")

        yield cold_answer


@pytest.fixture(scope="module")
def shared():
    with updatable_server("--max-cpu-loras", 1, "--max-num-seqs", 1) as server:
        yield server


@pytest.fixture
def one_slot(shared):
    yield shared
    for name in cards(shared):
        unload(shared, name)


class Reads:
    """Counts the reads of adapters, can hold them up, and sees when their results are freed."""

    def __init__(self):
        self.paths, self.results = [], []
        self.open = threading.Event()
        self.open.set()

    def num_alive(self):
        return sum(result() is not None for result in self.results)


@pytest.fixture
def reads(monkeypatch):
    seen, read = Reads(), Source.read

    def watched(source):
        seen.paths.append(source.path)
        assert seen.open.wait(PATIENCE_SECONDS)
        adapter = read(source)
        seen.results.append(weakref.ref(adapter))
        return adapter

    monkeypatch.setattr(Source, "read", watched)
    gc.disable()  # memory must come back at once, not at some later collection
    yield seen
    gc.enable()
    seen.open.set()


def error_of(response):
    return response.status_code, response.json()["error"]["type"]


def test_the_routes_need_their_switch(server):
    assert load(server, "a", R8).status_code == unload(server, "llama-r8").status_code == 404
    assert "llama-r8" in cards(server)


def test_load_then_unload(one_slot, cold):
    assert load(one_slot, "a", R8).text == "Success: LoRA adapter 'a' added successfully."
    assert answer(one_slot, "a") == cold(R8)
    assert (cards(one_slot)["a"]["root"], cards(one_slot)["a"]["parent"]) == (str(R8), "base")
    assert unload(one_slot, "a").text == "Success: LoRA adapter 'a' removed successfully."
    assert error_of(ask(one_slot, "a")) == error_of(unload(one_slot, "a")) == (404, "NotFoundError")
    assert cards(one_slot) == {}


@pytest.mark.parametrize(
    ("name", "path", "error", "words"),
    [
        ("", QV, (400, "InvalidUserInput"), "lora_name"),
        ("b", "", (400, "InvalidUserInput"), "lora_path"),
        ("base", QV, (400, "InvalidUserInput"), "base model"),
        ("a", QV, (400, "InvalidUserInput"), "load_inplace"),
        ("b", "./missing", (404, "NotFoundError"), "./missing"),
        ("b", "nul\0", (404, "NotFoundError"), "no such folder"),
        ("b", "/" + "x" * 5000, (404, "NotFoundError"), "no such folder"),
        ("b", ADAPTERS / "qwen2-r4", (400, "InvalidUserInput"), "_proj"),
    ],
    ids=range(8),
)
def test_a_refused_load_changes_nothing(one_slot, cold, name, path, error, words):
    load(one_slot, "a", R8)
    response = load(one_slot, name, path)
    assert error_of(response) == error
    assert words in response.json()["error"]["message"]
    assert set(cards(one_slot)) == in_memory(one_slot) == {"a"}
    assert answer(one_slot, "a") == cold(R8)


def test_a_failed_swap_keeps_weights_whose_files_are_lost(one_slot, cold, tmp_path):
    load(one_slot, "a", variant(tmp_path))
    (tmp_path / WEIGHTS).write_bytes(b"half a file")
    assert load(one_slot, "a", tmp_path, load_inplace=True).status_code == 400
    assert answer(one_slot, "a") == cold(R8)


@pytest.mark.parametrize("in_place", [True, False])
def test_new_weights_under_an_old_name_and_path_get_no_old_cache(
    one_slot, cold, tmp_path, in_place
):
    load(one_slot, "a", variant(tmp_path))
    answer(one_slot, "a")
    edited_copy(QV, tmp_path, {})
    assert answer(one_slot, "a") == cold(R8)
    if not in_place:
        unload(one_slot, "a")
    assert load(one_slot, "a", tmp_path, load_inplace=in_place).status_code == 200
    assert answer(one_slot, "a") == cold(QV) != cold(R8)


def test_the_prefix_cache_tells_adapters_apart_and_outlives_eviction(one_slot, cold):
    load(one_slot, "a", R8), load(one_slot, "b", QV)
    replies = [
        one_slot.post("completions", **body_for(name), cache_salt="apart")
        for name in ("a", "b", "base", "a")
    ]
    hits = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for reply in replies]
    assert hits == [False, False, False, True]
    assert [replies[i]["choices"][0] for i in (0, 1, 3)] == [cold(R8), cold(QV), cold(R8)]


@pytest.mark.parametrize("change", ["unload", "swap"])
def test_a_stream_finishes_on_the_weights_it_began_with(reads, change):
    body = body_for("a") | {"max_tokens": 50, "ignore_eos": True, "return_token_ids": True}
    with updatable_server(*BY_PRIORITY, "--max-num-seqs", 1, "--lora-modules", f"a={R8}") as server:
        wanted = server.complete(**body)["token_ids"]
        blocker = open_request(server.address, **BLOCKING)
        wait_until(lambda: server.engine.stats().num_waiting > 0)
        with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
            if change == "unload":
                assert unload(server, "a").status_code == 200
                assert ask(server, "a").status_code == 404
            else:
                assert load(server, "a", QV, load_inplace=True).status_code == 200
            assert reads.results[0]() is not None
            blocker.close()
            events = stream_events(reply.read().decode())
        assert [i for event in events for i in event["choices"][0]["token_ids"]] == wanted
        wait_until(lambda: reads.results[0]() is None)


@pytest.mark.parametrize("stage", ["refused", "waiting for room", "being read", "running"])
def test_unloading_frees_an_adapter_whose_request_was_cut_short(one_slot, reads, stage):
    load(one_slot, "a", R8), load(one_slot, "b", QV)
    if stage == "refused":
        body = body_for("a") | {"prompt": [PROMPT, [10**6]]}
        assert one_slot.http.post("/v1/completions", json=body).status_code == 400
    elif stage == "waiting for room":
        with open_request(one_slot.address, model="b", **ENDLESS):
            wait_until(lambda: one_slot.engine.stats().num_running > 0)
            with open_request(one_slot.address, model="a", **ENDLESS):
                assert in_memory(one_slot) == {"b"}
    else:
        reads.open.clear()
        with open_request(one_slot.address, model="a", **ENDLESS):
            wait_until(lambda: len(reads.paths) == 3)
            assert one_slot.complete(prompt="a")["finish_reason"], "a read must hold up nothing"
            if stage == "running":
                reads.open.set()
                wait_until(lambda: one_slot.engine.stats().num_used_blocks > 0)
        reads.open.set()
    assert unload(one_slot, "a").status_code == 200
    assert ask(one_slot, "b").status_code == unload(one_slot, "b").status_code == 200
    wait_until(lambda: reads.num_alive() == 0)
    wait_until_idle(one_slot.engine)


@pytest.mark.parametrize(
    "damage",
    [
        {WEIGHTS: None},
        {WEIGHTS: b""},
        {name: (QV / name).read_bytes() for name in (WEIGHTS, "adapter_config.json")},
        {
            "adapter_config.json": (R8 / "adapter_config.json")
            .read_text()
            .replace('a": 16', 'a": 4')
        },
        {"chat_template.jinja": "{{ messages[0].content }}"},
    ],
    ids=["deleted", "emptied", "other weights", "other alpha", "other template"],
)
def test_an_evicted_adapter_never_comes_back_as_another(one_slot, cold, tmp_path, damage):
    load(one_slot, "a", variant(tmp_path / "a")), load(one_slot, "b", QV)
    edited_copy(R8, tmp_path / "a", damage)
    response = ask(one_slot, "a")
    assert error_of(response) == (400, "BadRequestError")
    assert "evicted" in response.json()["error"]["message"]
    assert answer(one_slot, "b") == cold(QV)
    shutil.rmtree(tmp_path / "a")
    variant(tmp_path / "a")
    assert answer(one_slot, "a") == cold(R8)


def test_endless_traffic_for_the_only_slot_starves_nobody(one_slot, cold):
    load(one_slot, "b", QV), load(one_slot, "a", R8)
    served = threading.Event()

    def keep_busy():
        while not served.is_set():
            one_slot.complete(model="a", prompt="a", max_tokens=100, ignore_eos=True)

    with ThreadPoolExecutor(4) as pool:
        traffic = [pool.submit(keep_busy) for _ in range(4)]
        try:
            wait_until(lambda: one_slot.engine.stats().num_waiting > 0)
            got = answer(one_slot, "b")
        finally:
            served.set()
    assert got == cold(QV)
    assert [future.exception() for future in traffic] == [None] * 4


@pytest.fixture
def folder(tmp_path):
    for index in range(8):
        variant(tmp_path / f"all/{index}", lora_alpha=4 + index)
    return tmp_path / "all"


@pytest.mark.parametrize("budget", [("--max-cpu-loras", 2), ("--lora-memory-bytes", "300k")])
def test_many_requests_over_cold_adapters_with_few_slots(folder, cold, budget):
    names = [str(index % 8) for index in range(32)]
    wanted = {name: cold(folder / name) for name in set(names)}
    with updatable_server("--lora-dir", folder, *budget) as server, ThreadPoolExecutor(32) as pool:
        assert list(pool.map(lambda name: answer(server, name), names)) == [*map(wanted.get, names)]
        assert len(cards(server)) == 8
        assert 1 <= len(in_memory(server)) <= 4


def test_concurrent_first_uses_share_one_read(folder, reads):
    with Server(LLAMA, "--lora-dir", str(folder)) as server, ThreadPoolExecutor(8) as pool:
        assert (in_memory(server), cards(server)["3"]["rebased"]) == (set(), None)
        replies = list(pool.map(lambda _: ask(server, "3").status_code, range(8)))
        assert (replies, reads.paths) == ([200] * 8, [str(folder / "3")])
        assert (in_memory(server), cards(server)["3"]["rebased"]) == ({"3"}, False)


def test_the_folder_is_followed_as_it_changes_and_no_name_leaves_it(folder, cold):
    outside = variant(folder.parent / "outside")
    variant(folder.parent), variant(folder / ".half-copied")
    (folder / "link").symlink_to(outside)
    names = ["../outside", str(outside), "0/../../outside", "link", "..", ".", ".half-copied"]
    with updatable_server("--lora-dir", folder) as server:
        for name in [*names, "0/", "0\0", "x" * 5000, "team/new"]:
            assert error_of(ask(server, name)) == (404, "NotFoundError"), name
        variant(folder / "team/new", files={WEIGHTS: b"cut"})
        assert error_of(ask(server, "team/new")) == (400, "BadRequestError")
        edited_copy(R64, folder / "team/new", {})
        assert answer(server, "team/new") == cold(R64)
        edited_copy(QV, folder / "team/new", {})
        assert answer(server, "team/new") == cold(R64)
        assert unload(server, "team/new").status_code == 200
        assert answer(server, "team/new") == cold(QV)
        assert set(cards(server)) == {*"01234567", "team/new"}


@pytest.mark.parametrize(("plugins", "status"), [("x, lora_filesystem_resolver", 200), ("x", 404)])
def test_vllms_resolver_variables(folder, monkeypatch, plugins, status):
    monkeypatch.setenv("VLLM_PLUGINS", plugins)
    monkeypatch.setenv("VLLM_LORA_RESOLVER_CACHE_DIR", str(folder))
    with updatable_server() as server:
        assert ask(server, "0").status_code == status


def test_a_missing_folder_stops_the_start(tmp_path):
    with pytest.raises(OptionError, match="--lora-dir"):
        Server(LLAMA, "--lora-dir", str(tmp_path / "missing"))


def test_one_call_of_llm_may_name_more_adapters_than_fit(llm, folder, reads):
    loras = [LoRARequest(f"n{i % 8}", 1, folder / str(i % 8)) if i % 5 else None for i in range(20)]
    prompts = [f"prompt {index}" for index in range(20)]
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=2)
    tight = LLM(LLAMA, max_cpu_loras=2)
    got = tight.generate(prompts, params, lora_request=loras)
    assert (len(reads.paths), reads.num_alive()) == (8, 2)
    wanted = llm.generate(prompts, params, lora_request=loras)
    assert [(o.prompt, o.outputs) for o in got] == [(o.prompt, o.outputs) for o in wanted]
    shutil.rmtree(folder / "1")
    with pytest.raises(AdapterError, match="evicted"):
        tight.generate("a", params, lora_request=loras[1])
    assert tight.generate(prompts[2], params, lora_request=loras[2])[0].outputs == got[2].outputs

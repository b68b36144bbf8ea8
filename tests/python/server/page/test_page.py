"""The page at /, and /docs, in a headless browser."""

import math
import re

import pytest
from playwright.sync_api import expect
from support import (
    ADAPTERS,
    BLOCKING,
    BY_PRIORITY,
    FIXTURES,
    LLAMA,
    Server,
    edited_copy,
    open_request,
    read_json,
    wait_until,
    wait_until_idle,
)

PROMPT = "Tell me about the sea."
MARKUP = "<img src=x onerror=alert(1)>"
KEY = "sécret"
NUM_IN_FOLDER = 30


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Has no chat template, and a key, a prefix and many adapters."""
    folder = tmp_path_factory.mktemp("page")
    config = read_json(LLAMA / "tokenizer_config.json") | {"chat_template": None}
    model = edited_copy(LLAMA, folder / "model", {"tokenizer_config.json": config})
    for index in range(NUM_IN_FOLDER):
        edited_copy(ADAPTERS / "llama-qv", folder / f"adapters/many-{index:02}", {})
    modules = [f"classifier={FIXTURES / 'peft/classifier'}"]
    flags = ["--api-key", KEY, "--root-path", "/llm", "--lora-dir", str(folder / "adapters")]
    with Server(model, *flags, "--lora-modules", *modules) as server:
        server.http.headers = {b"Authorization": f"Bearer {KEY}".encode()}
        yield server


def run(page, prompt=PROMPT, max_tokens=12):
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.get_by_label("Prompt").fill(prompt)
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Finished")


def column(page, name):
    return page.get_by_role("article", name=name, exact=True)


def chat(server, model):
    fields = {"temperature": 0, "max_tokens": 12, "logprobs": True, "return_token_ids": True}
    messages = [{"role": "user", "content": PROMPT}]
    return server.post("chat/completions", model=model, messages=messages, **fields)["choices"][0]


def text_of(choice):
    parts = [bytes(entry["bytes"]) for entry in choice["logprobs"]["content"]]
    return b"".join(parts).decode(errors="replace")


def enter_key(page, key=KEY):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def test_each_column_has_its_models_answer_and_says_where_it_parts(visit, server):
    page = visit(server)
    expect(page.locator("#facts")).to_contain_text("3 of 3 adapters in memory")
    page.get_by_label("llama-qv").check()
    run(page)
    base = chat(server, "base")
    assert column(page, "base").locator(".text").text_content() == text_of(base)
    for name in ("llama-r8", "llama-r64", "llama-qv"):
        own = chat(server, name)
        assert column(page, name).locator(".text").text_content() == text_of(own)
        pairs = enumerate(zip(base["token_ids"], own["token_ids"], strict=False), 1)
        parting = next(number for number, (a, b) in pairs if a != b)
        column(page, name).get_by_role("button", name=f"from the base at token {parting}").click()
        expect(column(page, name).locator(".parting")).to_be_focused()
        expect(page.get_by_role("tooltip")).to_contain_text(f"Token {parting}")
        expect(page.get_by_role("tooltip")).to_contain_text("Here the base chose")

    boxes = [one.bounding_box() for one in page.get_by_role("article").all()]
    assert len({box["y"] for box in boxes}) == 1
    page.set_viewport_size({"width": 320, "height": 640})
    page.keyboard.press("ArrowRight")
    assert len({one.bounding_box()["x"] for one in page.get_by_role("article").all()}) == 1
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_the_keyboard_and_the_pointer_show_each_tokens_probability(visit, server):
    page = visit(server, color_scheme="dark")
    run(page)
    entries = chat(server, "base")["logprobs"]["content"]
    wanted = [f"{100 * math.exp(entry['logprob']):.1f}%" for entry in entries]
    chosen = page.locator("#tooltip .chosen span")
    spans = column(page, "base").locator(".token")

    page.get_by_role("button", name="Run").focus()
    page.keyboard.press("Tab")
    shown = []
    for span in spans.all():
        expect(span).to_be_focused()
        shown.append(chosen.all_text_contents())
        page.keyboard.press("ArrowRight")
    assert [value for values in shown for value in values] == wanted
    page.keyboard.press("Escape")
    expect(page.get_by_role("tooltip")).to_be_hidden()
    page.keyboard.press("Tab")
    expect(column(page, "llama-r8").get_by_role("button")).to_be_focused()

    spans.last.hover()
    expect(chosen).to_have_text(shown[-1])


def test_names_answers_and_errors_are_shown_as_text(visit):
    modules = [f'{{"name": "{MARKUP}", "path": "{ADAPTERS / "llama-r8"}"}}']
    with Server(LLAMA, "--lora-modules", *modules) as server:
        page = visit(server)

        def echo(route):  # the random model cannot be asked to write markup
            reply = route.fetch().text().replace('"token":"', f'"token":"{MARKUP}')
            codes = ",".join(map(str, MARKUP.encode()))
            route.fulfill(body=reply.replace('"bytes":[', f'"bytes":[{codes},'))

        page.route("**/chat/completions", echo)
        run(page, MARKUP, max_tokens=3)
        expect(page.get_by_role("checkbox", name=MARKUP)).to_be_checked()
        expect(column(page, MARKUP).get_by_role("heading")).to_have_text(MARKUP)
        expect(column(page, MARKUP).locator(".text")).to_contain_text(MARKUP)
        column(page, "base").locator(".parted-from").focus()
        expect(page.get_by_role("tooltip")).to_contain_text(f"Here {MARKUP} chose <img")

        page.unroute("**/chat/completions")
        server.model.adapters.remove(MARKUP)
        run(page)
        expect(column(page, MARKUP)).to_contain_text(f"'{MARKUP}' does not exist")
        expect(page.get_by_role("checkbox")).to_have_count(1)
        assert page.locator("main img").count() == 0
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_others_requests_show_in_the_throughput_and_escape_stops_a_run(visit):
    with Server(LLAMA, "--max-num-seqs", "1", *BY_PRIORITY) as server:
        page = visit(server)
        expect(page.locator("#throughput")).to_have_text("0")
        page.get_by_label("Prompt").fill(PROMPT)
        with open_request(server.address, **BLOCKING):
            expect(page.locator("#throughput")).to_have_text(re.compile("[1-9]"))
            expect(page.locator("#requests")).to_contain_text("1 running")
            page.keyboard.press("Enter")
            wait_until(lambda: server.http.get("/load").json()["server_load"] == 2)
            page.keyboard.press("Escape")
            expect(column(page, "base")).to_contain_text("stopped")
            wait_until(lambda: server.http.get("/load").json()["server_load"] == 1)
        wait_until_idle(server.engine)


def test_a_model_without_a_template_behind_a_key_and_a_prefix(visit, plain):
    page = visit(plain, "/llm")
    enter_key(page, "wrong")
    expect(page.get_by_text("refused that key")).to_be_visible()
    enter_key(page)
    expect(page.get_by_label("Prompt")).to_be_focused()
    run(page, max_tokens=24)
    fields = {"temperature": 0, "max_tokens": 24, "skip_special_tokens": False}
    for name in ("base", "many-00"):
        text = plain.complete(model=name, prompt=PROMPT, include_stop_str_in_output=True, **fields)
        assert column(page, name).locator(".text").text_content() == text["text"]
    expect(column(page, "classifier")).to_contain_text("cannot generate")

    page.get_by_role("link", name="API").click()  # the key is not asked for again
    expect(page).to_have_url(f"{plain.url}/llm/docs")
    expect(page.get_by_text("/v1/chat/completions")).to_be_visible()


def test_any_of_many_adapters_can_be_found_and_more_than_six_run(visit, plain):
    page = visit(plain, "/llm/")
    enter_key(page)
    expect(page.locator("#unlisted")).to_have_text(f"and {NUM_IN_FOLDER + 2 - 12} more")
    for name in ("base", "classifier"):
        page.get_by_label(name).uncheck()
    page.get_by_label("Find an adapter").fill("MANY-2")
    for index in range(22, 29):
        page.get_by_label(f"many-{index}").check()
    expect(page.locator(".chip", has_text="many-28")).to_contain_text("not loaded")
    run(page, max_tokens=4)
    expect(page.get_by_text("Same as many-00", exact=True)).to_have_count(7)
    expect(page.locator(".chip", has_text="many-28")).not_to_contain_text("not loaded")


def test_the_docs_show_every_route_and_field_of_the_openapi_document(visit, server):
    document = server.http.get("/openapi.json").json()
    page = visit(server, "/docs")
    paths = [path for path, methods in document["paths"].items() for _ in methods]
    expect(page.locator(".path")).to_have_text(paths)
    page.get_by_label("Find a route or field").fill("label_token_ids")
    expect(page.locator(".path:visible")).to_have_text(["/generative_scoring"])
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    fields = page.locator(".operation[open] > dl").first.locator("dt code")
    wanted = document["components"]["schemas"]["ScoringRequest"]["properties"]
    expect(fields).to_have_count(len(wanted))
    assert set(fields.all_text_contents()) == set(wanted)

    # Every schema can be drawn: each pass opens what the last one revealed.
    opens_all = "all => all.forEach(one => one.open = true)"
    for _ in range(3):
        page.locator("details").evaluate_all(opens_all)
        expect(page.locator("details[open]:not(:has(> dl))")).to_have_count(0)


def test_only_the_files_are_served_without_the_key(plain):
    def get(path):
        return plain.http.get(path, headers={"Authorization": ""})

    for path in ("/", "/docs", "/static/compare.js", "/llm/static/common.css"):
        assert get(path).headers["content-security-policy"].startswith("default-src 'none'")
    assert [get(path).status_code for path in ("/page/status", "/openapi.json")] == [401, 401]
    assert [get(f"/static/{name}").status_code for name in ("no.js", "routes.py")] == [404, 404]


def test_the_pages_can_be_switched_off():
    with Server(LLAMA, "--disable-fastapi-docs") as server:
        for path in ("/", "/docs", "/static/compare.js", "/page/status"):
            assert server.http.get(path).status_code == 404


def test_a_model_that_does_not_generate_says_what_it_does(visit):
    with Server(FIXTURES / "retrieval/embedder") as embedder:
        page = visit(embedder)
        expect(page.locator("#pooling")).to_contain_text("it makes embeddings")
        expect(page.locator("#ask")).to_be_hidden()

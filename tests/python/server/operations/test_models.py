import openai
import pytest
from support import ADAPTERS, LLAMA, Server, scrape

NAMES = ["team/project/adapter", "a b?c#d%2F", "é"]


@pytest.fixture(scope="module")
def named():
    modules = [f"{name}={ADAPTERS / 'llama-qv'}" for name in NAMES]
    with Server(LLAMA, "--lora-modules", *modules) as server:
        yield server


def test_each_listed_model_can_be_retrieved(named):
    listed = named.client.models.list().data
    assert [card.id for card in listed] == ["base", *NAMES]
    assert [named.client.models.retrieve(card.id) for card in listed] == listed


def test_a_slash_in_the_id_need_not_be_escaped(named):
    assert named.http.get(f"/v1/models/{NAMES[0]}").json()["id"] == NAMES[0]
    assert named.http.get("/v1/models/").json() == named.http.get("/v1/models").json()


def test_an_unknown_id_is_a_404_that_is_counted_under_the_route(named):
    with pytest.raises(openai.NotFoundError, match="'team' does not exist"):
        named.client.models.retrieve("team")
    assert scrape(named)("http_requests_total", handler="/v1/models/{id}", status="4xx") == 1

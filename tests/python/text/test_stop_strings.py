import random

import pytest

from graft.text.stop_strings import StopStrings


def cut_by_character(text, stops, include):
    for end in range(1, len(text) + 1):
        if matched := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(matched, key=len)
            return text[: end if include else end - len(stop)], stop
    return text, None


@pytest.mark.parametrize("include", [False, True])
def test_how_the_text_is_split_never_shows(include):
    rng = random.Random(3)

    def word(low, high):
        return "".join(rng.choices("abc", k=rng.randint(low, high)))

    for _ in range(3000):
        stops = [word(1, 6) for _ in range(rng.randint(1, 3))]
        pieces = [word(0, 4) for _ in range(8)]
        matcher, sent, match = StopStrings(stops, include), "", None
        for piece in pieces:
            released, match = matcher.push(piece)
            sent += released
            if match:
                break
        expected = cut_by_character("".join(pieces), stops, include)
        assert (sent + matcher.flush(), match) == expected


def test_only_a_possible_start_is_held_back():
    matcher = StopStrings(["END"], False)
    assert [matcher.push(piece)[0] for piece in ("the E", "N", "VOY E")] == ["the ", "", "ENVOY "]
    assert matcher.flush() == "E"


def test_a_match_that_came_too_early_stays_ignored():
    matcher = StopStrings(["a", "abc"], False)
    assert matcher.push("a", may_stop=False) == ("", None)
    assert matcher.push("x") == ("ax", None)

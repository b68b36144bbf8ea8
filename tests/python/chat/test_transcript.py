from graft.chat.transcript import ImagePart, Transcript


def two_calls(*, takes_later_system_messages):
    transcript = Transcript(takes_later_system_messages=takes_later_system_messages)
    transcript.add("user", ["Look."])
    transcript.add_call("a", "left", {})
    transcript.add_call("b", "right", {})
    return transcript


def test_the_images_of_results_follow_the_last_result_in_order():
    transcript = two_calls(takes_later_system_messages=True)
    transcript.add_result("a", [ImagePart("one", "first"), "Left."])
    transcript.add_result("b", [ImagePart("two", "second")])
    transcript.add("user", [ImagePart("three", "third"), "Well?"])
    (_, calls, *rest), urls = transcript.finish()
    assert [call["id"] for call in calls["tool_calls"]] == ["a", "b"]
    assert rest == [
        {"role": "tool", "content": "Left.", "tool_call_id": "a", "name": "left"},
        {"role": "tool", "content": "", "tool_call_id": "b", "name": "right"},
        {"role": "user", "content": [{"type": "image"}] * 3 + [{"type": "text", "text": "Well?"}]},
    ]
    assert list(urls.items()) == [("first", "one"), ("second", "two"), ("third", "three")]


def test_a_system_message_that_the_template_refuses_starts_no_turn_after_a_result():
    transcript = two_calls(takes_later_system_messages=False)
    transcript.add_result("a", ["Left."])
    transcript.add("system", ["Be brief."])
    last = transcript.finish()[0][-1]
    assert (last["role"], last["content"]) == ("tool", "Left.\nBe brief.")

from hypothesis import given
from hypothesis import strategies as st

from specdecode_runtime.server.detokenizer import Detokenizer, Token

texts = st.text("abé🙂", min_size=1, max_size=4)


@given(
    st.lists(texts, max_size=8), st.lists(texts, max_size=3), st.integers(1, 5), st.integers(1, 4)
)
def test_released_text_ends_before_the_first_stop_string(words, stops, token_size, step_size):
    data = "".join(words).encode()
    tokens = [data[start : start + token_size] for start in range(0, len(data), token_size)]
    detokenizer, text, released, seen = Detokenizer(stops), "", [], b""
    for number, token in enumerate(tokens):
        detokenizer.add(Token(number, token))
        seen += token
        if detokenizer.stopped:
            break
        if number % step_size == 0:
            part, part_tokens = detokenizer.release(final=False)
            text, released = text + part, released + part_tokens
    part, part_tokens = detokenizer.release(final=True)

    starts = [seen.find(stop.encode()) for stop in stops if stop.encode() in seen]
    assert detokenizer.stopped == any(stop.encode() in data for stop in stops)
    expected = seen[: min(starts, default=len(seen))]
    assert text + part == expected.decode()
    assert b"".join(token.data for token in released + part_tokens) == expected

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specdecode_kernels.ngram import NgramIndex


def index_of(*texts, capacity=4096, windows=(1, 12), owner=0):
    index = NgramIndex(capacity, *windows)
    for text in texts:
        index.begin(owner)
        index.extend(list(text))
    return index


def propose(index, corpus=None, depth=4, nodes=8, breadth=(1, 1)):
    return index.propose(corpus, depth, nodes, *breadth, 0.0)


def test_continues_the_earlier_occurrence():
    tokens, parents, _ = propose(index_of([1, 2, 3, 4, 5, 6, 7, 9, 1, 2]))
    assert (tokens, parents) == ([3, 4, 5, 6], [0, 1, 2, 3])


def test_a_longer_match_beats_a_more_recent_one():
    assert propose(index_of([1, 2, 3, 50, 9, 3, 60, 1, 2, 3]), depth=1)[0] == [50]


def test_a_match_shorter_than_the_minimum_window_is_not_used():
    text = [1, 2, 50, 9, 1, 2]
    assert propose(index_of(text, windows=(2, 4)), depth=1)[0] == [50]
    assert propose(index_of(text, windows=(3, 4)), depth=1)[0] == []


def test_context_beyond_the_maximum_window_does_not_count():
    assert propose(index_of([1, 2, 3, 50, 9, 3, 60, 1, 2, 3], windows=(1, 1)), depth=1)[0] == [60]


def test_breadth_narrows_as_the_match_grows():
    def children(context):
        text = [token for last in (50, 60, 70) for token in (*context, last)] + context
        return len(propose(index_of(text, windows=(1, 4)), depth=1, breadth=(1, 3))[0])

    assert (children([1]), children([1, 2, 3, 4])) == (3, 1)


def test_a_repetition_goes_on_past_the_end_of_the_text():
    assert propose(index_of([7, 8, 7, 8, 7]), depth=6)[0] == [8, 7, 8, 7, 8, 7]


def test_the_corpus_serves_only_its_owner():
    corpus = index_of([1, 2, 3, 4], [5, 6], owner=11)
    assert propose(index_of([1, 2], owner=11), corpus)[0] == [3, 4]
    assert propose(index_of([1, 2], owner=12), corpus)[0] == []


def test_the_oldest_text_is_evicted():
    corpus = index_of([1, 2, 3], range(100, 150), capacity=64)
    assert propose(index_of([1, 2]), corpus)[0] == [3]
    corpus.extend(list(range(200, 220)))
    assert propose(index_of([1, 2]), corpus)[0] == []
    assert propose(index_of([140, 141]), corpus, depth=2)[0] == [142, 143]


@given(
    texts=st.lists(st.lists(st.integers(0, 4), max_size=80), min_size=1, max_size=5),
    depth=st.integers(0, 8),
    nodes=st.integers(0, 63),
)
def test_any_text_gives_a_well_formed_tree(texts, depth, nodes):
    corpus = index_of(*texts[1:], capacity=50)
    tokens, parents, chances = propose(index_of(texts[0]), corpus, depth, nodes, (2, 4))
    assert len(tokens) <= nodes
    assert len(set(zip(parents, tokens, strict=True))) == len(tokens)
    assert set(tokens) <= set(range(5))
    assert chances == sorted(chances, reverse=True)
    depths = [0]
    for parent in parents:
        depths.append(depths[parent] + 1)
    assert max(depths) <= depth


def test_impossible_windows_are_refused():
    with pytest.raises(ValueError, match="min_window <= max_window"):
        NgramIndex(100, 3, 2)

from hypothesis import given
from hypothesis import strategies as st

from headrace.llm.model.packing import pack, split_by_budget

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=8)


@given(sequences)
def test_each_prefix_appears_once_and_sees_only_its_own_past(batch):
    tree = pack(batch)
    assert len(tree) == len({tuple(s[: n + 1]) for s in batch for n in range(len(s))})
    for sequence, path in zip(batch, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence
        assert tree.positions[path].tolist() == list(range(len(sequence)))
        for depth, node in enumerate(path):
            visible = [other for other in range(len(tree)) if other <= node < tree.ends[other]]
            assert visible == path[: depth + 1].tolist()


def test_an_episode_over_the_budget_is_still_computed_once():
    turns = [list(range(length)) for length in (30, 60, 90)]
    assert split_by_budget([turns], 20) == [[0, 1, 2]]


@given(st.lists(sequences, min_size=1, max_size=4), st.integers(1, 40))
def test_packs_keep_to_the_budget_and_split_a_group_only_if_they_must(groups, budget):
    flat = [sequence for group in groups for sequence in group]
    packs = split_by_budget(groups, budget)

    assert sorted(index for indices in packs for index in indices) == list(range(len(flat)))
    for indices in packs:
        longest = max(len(flat[index]) for index in indices)
        assert len(pack([flat[index] for index in indices])) <= max(budget, longest)
    first = 0
    for group in groups:
        members = set(range(first, first := first + len(group)))
        if len(pack(group)) <= budget:
            assert any(members <= set(indices) for indices in packs)

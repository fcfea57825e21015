from autolaunch.formats.mapping import Worker
from autolaunch.launch.diagnosis.stacks import describe_stacks

WORKERS = [Worker(rank, "n1", None, rank, None) for rank in range(20)]


def headings(stacks, slow):
    text, _ = describe_stacks(stacks, WORKERS, name_odd=False, slow=slow)
    return [line for line in text.splitlines() if line.startswith("rank")]


def test_a_slow_rank_is_marked_and_comes_last_however_many_stacks_there_are():
    shown = headings({rank: (f"line {rank}",) for rank in range(20)}, slow=[3])
    assert (len(shown), shown[-1]) == (6, "rank 3 (slow)")


def test_a_slow_rank_is_named_among_those_that_share_its_stack():
    assert headings({0: ("a",), 1: ("a",), 2: ("b",)}, slow=[1]) == ["rank 2", "ranks 0-1 (slow: rank 1)"]

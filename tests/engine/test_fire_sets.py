import random

import pytest
import reference

from harness import choose_fire_set


@pytest.mark.parametrize("seed", range(200))
def test_choose_fire_set_matches_the_reference(seed):
    generator = random.Random(seed)
    fire_counts = [generator.randint(0, 4) for _ in range(generator.randint(0, 9))]
    stats = [(fires, fires + generator.randint(0, 5)) for fires in fire_counts]
    total = sum(fire_counts) + generator.randint(1, 3)
    max_tokens = generator.randint(0, 6)
    token_stats = [
        {"token": f"t{index}", "fires": fires, "occurrences": occurrences}
        for index, (fires, occurrences) in enumerate(stats)
    ]
    expected = [f"t{index}" for index in reference.select_greedy(stats, total, max_tokens)]
    assert choose_fire_set(token_stats, total, max_tokens) == expected
    assert choose_fire_set(token_stats, 0) == []

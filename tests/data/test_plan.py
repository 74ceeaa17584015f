import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainrig.data.plan import EpochPlan, epoch_order


@given(st.integers(0, 50), st.integers(0, 2**32 - 1), st.integers(0, 999))
def test_an_order_depends_on_seed_and_epoch_alone(count, seed, epoch):
    expected = np.random.RandomState([seed, epoch]).permutation(count)
    np.testing.assert_array_equal(
        epoch_order(count, shuffle=True, seed=seed, epoch=epoch), expected
    )


@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 4), st.integers(1, 3))
def test_ranks_and_workers_cover_an_epoch_in_equal_steps(count, batch_size, ranks, workers):
    seen = set()
    for rank in range(ranks):
        plan = EpochPlan(count, batch_size, shuffle=True, rank=rank, ranks=ranks)
        steps = 0
        for worker in range(workers):
            batches = plan.batches(3, 1, (worker, workers))
            flat = [index for batch in batches for index in batch]
            assert plan.positions(3, 1, (worker, workers)).tolist() == flat
            seen, steps = seen | set(flat), steps + len(batches)
        assert steps == -(-count // batch_size)
    assert seen == set(range(count))

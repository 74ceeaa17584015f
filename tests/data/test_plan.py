import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainrig.data.plan import epoch_order


@given(st.integers(0, 50), st.integers(0, 2**32 - 1), st.integers(0, 999))
def test_an_order_depends_on_seed_and_epoch_alone(count, seed, epoch):
    expected = np.random.RandomState([seed, epoch]).permutation(count)
    np.testing.assert_array_equal(
        epoch_order(count, shuffle=True, seed=seed, epoch=epoch), expected
    )

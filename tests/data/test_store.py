"""The store gives back what was read, whatever was added, changed or evicted before."""

import gc
import pickle
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainrig.data import Field
from trainrig.data.cache.keys import CacheKey
from trainrig.data.cache.lookup import Filling, open_store
from trainrig.data.options import LoaderOptions
from trainrig.data.recipe import Prepared

FIELDS = {
    "table": Field("table", "float32", (None, 2), "row"),
    "nodes": Field("nodes", "int16", (None, None), "node"),
    "scalar": Field("scalar", "float64"),
    "text": Field("text", "text"),
}
DAMAGED = 13


def values_of(id, edits):
    """Records of one parity have one table shape and node width, which those of the other lack."""
    start, odd = 100 * id + edits, id % 2
    return {
        "table": np.arange(start, start + 200 + 6 * odd, dtype="f4").reshape(-1, 2),
        "nodes": np.arange(start, start + id % 3 * (2 + odd), dtype="i2").reshape(-1, 2 + odd),
        "scalar": np.array(start / 7),
        "text": np.array("é" * id),
    }


@dataclass
class Files:
    """Records that can be edited, and a note of each one that is read."""

    name: str = "a"
    edits: list = field(default_factory=lambda: [0] * 40)
    reads: list = field(default_factory=list)

    def __call__(self, ids):
        self.reads += ids
        return [
            Prepared({}, damage="torn")
            if id == DAMAGED
            else Prepared(values_of(id, self.edits[id]), f"{id}-{self.edits[id]}")
            for id in ids
        ]

    def open(self, ids, budget=1e9):
        self.reads, ids = [], list(ids)
        options = LoaderOptions(on_error="skip", cache_gb=budget / 1e9)
        key = CacheKey.of(self.name, self.name, ids, [self.edits[id] for id in ids])
        return open_store(Filling(self, ids, FIELDS, options), key)

    def expected(self, ids):
        return [values_of(id, self.edits[id]) for id in ids if id != DAMAGED]


def assert_holds(store, expected):
    rows = np.arange(len(expected))[::-1]
    for name, column in store.columns.items() if expected else ():
        wanted, gathered = [expected[row][name] for row in rows], column.gather(rows)
        if name == "nodes":
            np.testing.assert_array_equal(gathered.values, np.concatenate(wanted), strict=True)
            assert np.diff(gathered.offsets).tolist() == list(map(len, wanted))
        else:
            np.testing.assert_array_equal(gathered, np.stack(wanted), strict=True)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("[!l]*/**/*") if path.is_file())


STEP = st.tuples(
    st.integers(0, 1),
    st.lists(st.integers(0, 19), min_size=1, unique=True),
    st.lists(st.integers(0, 39), max_size=12),
    st.sampled_from([500, 8000, 25_000, 1e9]),
    st.booleans(),
)


@settings(max_examples=25)
@given(st.lists(STEP, min_size=2, max_size=6))
def test_any_history_of_edits_selections_and_budgets_gives_the_current_values(
    tmp_path_factory, steps
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINRIG_CACHE", str(cache := tmp_path_factory.mktemp("cache")))
        patch.setattr(gc, "collect", lambda: 0)  # It is slow, and these stores are in no cycle.
        files, live = Files(), []
        for parity, halves, edited, budget, stays in steps:
            for id in edited:
                files.edits[id] += 1
            ids = [2 * half + parity for half in halves]
            store = files.open(ids, budget)
            assert store.damage == {n: "torn" for n, id in enumerate(ids) if id == DAMAGED}
            digests = [f"{id}-{files.edits[id]}".encode() for id in ids if id != DAMAGED]
            assert store.digests.tolist() == digests
            assert store.has_values or budget < 1e9
            assert size_of(cache) <= budget or live
            if store.has_values:
                assert_holds(store, files.expected(ids))
                live += [(store, files.expected(ids))] * stays
            del store
        for store, expected in live:
            assert_holds(store, expected)
            assert_holds(pickle.loads(pickle.dumps(store)), expected)


def test_only_records_that_are_new_or_changed_are_read(cache):
    files = Files()
    files.open(range(30))
    files.edits[4] += 1
    assert_holds(files.open(range(38, -1, -2)), files.expected(range(38, -1, -2)))
    assert files.reads == [38, 36, 34, 32, 30, 4]
    assert files.open([13, 3]).damage == {0: "torn"}
    assert files.reads == []


def test_records_beyond_the_budget_are_listed_once_and_kept_when_it_is_raised(cache):
    files, ids = Files(), range(0, 40, 2)
    assert not files.open(ids, 8000).has_values
    assert files.open(ids, 8000).columns["table"].shapes.tolist() == [[100, 2]] * 20
    assert files.reads == []
    assert_holds(files.open(ids), files.expected(ids))


def test_earlier_states_do_not_pile_up_and_unchanged_records_are_not_read_to_drop_them(cache):
    files, ids = Files(), range(0, 40, 2)
    files.open(ids)
    once = size_of(cache)
    for _ in range(12):
        for id in (0, 2, 4):
            files.edits[id] += 1
        assert_holds(files.open(ids), files.expected(ids))
        assert files.reads == [0, 2, 4]
        assert size_of(cache) < 1.4 * once


def test_the_least_recently_used_entry_makes_room_unless_it_is_in_use(cache):
    a, b, c, d = (Files(name) for name in "abcd")
    ids = range(0, 40, 2)
    in_use = a.open(ids)
    budget = 3.5 * size_of(cache)
    for files in (b, c, b, d):
        assert files.open(ids, budget).has_values
        assert size_of(cache) <= budget
    for files, reads in ((a, 0), (b, 0), (d, 0), (c, 20)):
        files.open(ids, budget)
        assert len(files.reads) == reads
    assert not Files("e").open(ids, budget / 2).has_values
    assert_holds(pickle.loads(pickle.dumps(in_use)), a.expected(ids))

"""The short form of `tests/soak`, which makes its own assertions."""

from support.soak import soak


def test_kills_among_publishes_deletes_and_collections_lose_nothing(deployment):
    counts = soak(deployment, kills=4, elements=20_000)
    assert counts["kills"] == 4
    assert counts["acknowledged"] >= 12 and counts["collections"] > 0 and counts["most deltas"] > 0

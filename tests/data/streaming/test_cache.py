import os

from klaam_pipeline.data.streaming.blocks import BlockCache
from tests.making import write


def test_the_cache_drops_what_was_wanted_longest_ago_and_a_killed_writers_draft(tmp_path):
    cache = BlockCache(tmp_path, 300)
    write(tmp_path / "z.100.0.draft", "half")
    for age, key in enumerate("abc"):
        cache.add(key, 100, lambda file: file.write_bytes(bytes(100)), wait=True)
        os.utime(cache.path(key), (age, age))
    cache.keep("a")
    cache.add("d", 100, lambda file: file.write_bytes(bytes(100)), wait=True)
    assert sorted(file.name for file in tmp_path.glob("*.[bd]*")) == ["a.block", "c.block", "d.block"]


def test_a_block_that_is_fetched_again_while_it_is_dropped_keeps_its_draft(tmp_path):
    cache = BlockCache(tmp_path, 100)

    def write_while_others_make_room(draft):
        draft.write_bytes(b"new")
        cache.path("a").write_bytes(b"old")
        for key in "bc":
            cache.add(key, 100, lambda file: file.write_bytes(bytes(100)), wait=True)

    cache.add("a", 100, write_while_others_make_room, wait=True)
    assert cache.path("a").read_bytes() == b"new"

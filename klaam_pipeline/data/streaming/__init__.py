"""Reading Parquet and tar shards in place, a block at a time, through a cache of bounded size."""

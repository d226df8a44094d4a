# Five hours of read Arabic. The model and its settings are the defaults.
# data_root holds commonlanguage/ and read/, which scripts/rebuild_result.py lays out from their sources.
train:
  - {name: commonlanguage, path: commonlanguage/train.tsv}  # dev.tsv is a test set
  - {name: ahmed, path: read/ahmed}
  - {name: abubakr, path: read/abubakr}

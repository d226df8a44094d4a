"""The settings of a run: defaults, then one YAML file, then flags."""

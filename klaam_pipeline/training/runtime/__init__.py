"""The machine under a run: launchers, signals, memory and FSDP."""

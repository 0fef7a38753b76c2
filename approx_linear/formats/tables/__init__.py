"""Table files: one layout to a module, chosen by `reading` and `writing`."""

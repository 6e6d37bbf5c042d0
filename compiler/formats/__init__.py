"""From the ways in which checkpoints store weights to the layouts of `ops.layouts`.

`declared`, `sources`, `bands` and `shares` decide everything from headers, without torch. The others move the bytes.
"""

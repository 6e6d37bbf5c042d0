"""From the ways in which checkpoints store weights to the layouts of `ops.layouts`.

`declared`, `sources` and `bands` decide everything from headers, without torch. The other modules move the bytes.
"""

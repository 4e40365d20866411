"""Runs a stage tile by tile, in this run's pool and in those that are idle.

`_compile` finds the stages and chooses their tiles. The grid, the threads and the comparison at
seams are those of `map_tiles`.
"""

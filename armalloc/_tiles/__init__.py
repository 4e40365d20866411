"""Runs a local function on one part of an array at a time.

`mapping.py` has `map_tiles`. It tries the function on small corners (`corners.py`), chooses the
tiles (`budget.py`, `sizing.py`), and runs them (`scheduler.py`, `runner.py`), comparing neighbours
at their seams (`seams.py`). `backgrounds.py`, `outlines.py` and `solids.py` each catch one kind of
wrong halo that corners and seams miss.

The stages of networks use the same grids, sizing, scheduler, seams and reductions.
"""

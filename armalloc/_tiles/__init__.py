"""Runs a local function on one part of an array at a time.

`geometry`, `sizing`, `scheduler` and `seams` know nothing of `map_tiles`, which the others make up.
"""

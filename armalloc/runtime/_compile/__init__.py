"""From a network to a program: a flat list of ops over storage slots. It touches no memory.

`program.py` calls the rest, in this order: `copies`, `slots` with `lifetimes`, and `shapes`.
"""

"""From a network to a program: a flat list of ops over storage slots. It touches no memory.

`arrange.py` orders the layers for `budget.py`, which calls the rest: `copies`; `stages` with
`cuts`, and `bodies` for those that it cuts; then `program`, which uses `slots` with `lifetimes`,
and `shapes`.
"""

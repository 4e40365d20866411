"""The part of ``armalloc run`` that lives in the program's own interpreter."""

"""Follows a whole program's allocations: for reports, for ``debug=True`` and to trim idle pools."""

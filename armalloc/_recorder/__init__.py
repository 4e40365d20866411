"""Notes which line of the program made each allocation, for reports and for ``debug=True``."""

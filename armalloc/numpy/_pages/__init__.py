"""The heap of the NumPy pool, which moves pages to where its blocks need them."""

"""Benchmarks. Each module but `harness` has `figures(options)`; `python -m bench` runs them."""

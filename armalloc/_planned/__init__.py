"""Planned pools: groups record their tensors' lifetimes, and take turns in planned memory."""

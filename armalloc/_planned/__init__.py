"""Planned pools: groups record their tensors' lifetimes, and share planned memory."""

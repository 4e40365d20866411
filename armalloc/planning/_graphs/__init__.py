"""Graphs of steps and values, and the passes that turn one into a trace."""

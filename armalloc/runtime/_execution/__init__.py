"""Runs a program: its arguments, its memory and the calls of its layers."""

"""One run: its arguments, its workspace and the calls of its layers."""

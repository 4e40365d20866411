"""What both drop-in pools stand on: a heap, and the replay of a planned pass."""

"""The driver itself: entry points, devices, fences, and when it lets go of memory."""

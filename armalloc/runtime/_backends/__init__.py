"""What the host and OpenCL each do for a loaded network."""

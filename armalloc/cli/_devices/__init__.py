"""What `armalloc devices` tells of a device, and how it tests one. These modules load pyopencl."""

"""Plain C building blocks: pages, a spinlock and an address map."""

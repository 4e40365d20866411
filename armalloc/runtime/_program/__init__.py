"""What a load works out from a network. It touches no memory, and knows no backend."""

"""PyTorch's names for communication between ranks, and the launcher."""

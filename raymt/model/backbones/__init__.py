"""The layer stacks: the Transformer and the LSTM."""

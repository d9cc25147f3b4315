"""The model: architectures, backbones, parameters, the loss and the two training paths."""

"""The pieces that training steps are composed of: loops, layers, gradients and their sums."""

"""The child process of `scalekeeper audit`, and the scalers that it can drive."""

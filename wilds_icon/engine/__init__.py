"""The built-in loop, on Accelerate."""

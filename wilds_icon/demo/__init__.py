"""The paper's Figure 2, on real MNIST digits."""

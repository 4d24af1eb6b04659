"""The `Learner`, which turns batches into a loss, and `fit`, the loop that drives it."""

"""What is made from a run's files after training."""

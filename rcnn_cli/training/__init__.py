"""Training: the loop, one step of it, and the run's folder. Start at trainer.py."""

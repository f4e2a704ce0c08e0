"""Running a trained detector on images."""

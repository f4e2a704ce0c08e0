"""Scoring a model, or a file of detections, on annotated data."""

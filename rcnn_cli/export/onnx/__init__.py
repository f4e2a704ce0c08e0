"""A detector as one ONNX file, from a picture to its detections. export.py is the way in."""

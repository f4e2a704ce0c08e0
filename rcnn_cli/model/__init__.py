"""The detector, arranged as the paper is. Start at faster_rcnn.py. Nothing here reads or writes a file."""

"""The second stage: from each region of interest (RoI) to a class, a better box and a mask."""

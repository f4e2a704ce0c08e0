"""Faster R-CNN with a feature pyramid: train, evaluate and debug it on COCO-format data.

Shapes are written with one legend throughout:

    B  images              A  anchors of an image      G  ground-truth slots
    R  RoIs of an image    K  classes, background (0) included
    C  channels            H, W  height and width of the padded input (the *canvas*) or of a feature map

Boxes are half-open (x1, y1, x2, y2) floats in network-input pixels unless a name says otherwise, and every pair of
lengths that goes with them is (width, height). Padding travels with a boolean `valid`.
"""

"""From COCO, YOLO, Pascal VOC or LabelMe annotations to batches on a device."""

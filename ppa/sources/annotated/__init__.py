"""The sources of images with annotations: COCO, YOLO, and a folder of masks."""

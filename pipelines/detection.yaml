# torchvision's multi-scale recipe for detection. Its models subtract the mean themselves.
name: detection
source: {type: coco, path: detection/instances.json}
stages:
  - decode_image
  - random_shortest_size: {sizes: [480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800], max_size: 1333}
  - random_flip
  - normalize
  - drop_small_boxes
  - batch_by_aspect_ratio
  - detection_targets

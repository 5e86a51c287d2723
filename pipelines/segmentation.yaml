# torchvision's recipe for semantic segmentation. Padding is class 255, for the loss to ignore.
name: segmentation
source: {type: masks, path: segmentation}
stages:
  - decode_image
  - decode_mask: {fill: 255}
  - random_resize: {size: [260, 1040]}
  - random_flip
  - pad_to: {size: 480}
  - random_crop: {size: 480}
  - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}

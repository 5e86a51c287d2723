# The recipe of torchvision's IMAGENET1K_V2 weights for ResNet-50.
name: resnet-v2
source: {type: files, path: photos, field: image, labels: folders}
stages:
  - decode_image
  - random_resized_crop: {size: 176}
  - random_flip
  - trivial_augment: {interpolation: bilinear}
  - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  - random_erasing: {p: 0.1}
  - mixup: {classes: 1000, alpha: 0.2, cutmix_alpha: 1, smoothing: 0.1}

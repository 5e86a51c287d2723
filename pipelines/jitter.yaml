# The usual training recipe, with colour jitter.
name: jitter
source: {type: files, path: photos, field: image, labels: folders}
stages:
  - decode_image
  - random_resized_crop: {size: 224}
  - random_flip
  - color_jitter: {brightness: 0.4, contrast: 0.4, saturation: 0.4}
  - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}

# Pre-training a masked autoencoder (He et al., 2022).
name: mae
source: {type: files, path: photos, field: image, labels: folders}
stages:
  - decode_image
  - random_resized_crop: {size: 224, scale: [0.2, 1], interpolation: bicubic}
  - random_flip
  - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}

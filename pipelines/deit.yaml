# DeiT (Touvron et al., 2021), as timm runs it.
name: deit
source: {type: files, path: photos, field: image, labels: folders}
stages:
  - decode_image
  - random_resized_crop: {size: 224, interpolation: bicubic}
  - random_flip
  - timm_augment: {config: rand-m9-mstd0.5-inc1, interpolation: bicubic, fill: [124, 116, 104]}
  - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  - random_erasing: {p: 0.25, scale: [0.02, 0.3333], ratio: [0.3, 3.333], value: noise}
  - mixup: {classes: 1000, alpha: 0.8, cutmix_alpha: 1, smoothing: 0.1}

# DINO (Caron et al., 2021), with the crops and the blur of DINOv2: two large views and eight small.
name: dino
source: {type: files, path: photos, field: image, labels: folders}
stages:
  - decode_image
  - views:
      name: blurred
      names: [global_1]
      keep: true
      stages:
        - random_resized_crop: {size: 224, scale: [0.32, 1], interpolation: bicubic}
        - random_flip
        - maybe:
            name: jitter
            p: 0.8
            stages: [color_jitter: {brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1, hsv: 8-bit}]
        - maybe: {name: grey, p: 0.2, stages: [grayscale: {channels: 3}]}
        - gaussian_blur: {kernel_size: 9}
        - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  - views:
      name: solarized
      names: [global_2]
      keep: true
      stages:
        - random_resized_crop: {size: 224, scale: [0.32, 1], interpolation: bicubic}
        - random_flip
        - maybe:
            name: jitter
            p: 0.8
            stages: [color_jitter: {brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1, hsv: 8-bit}]
        - maybe: {name: grey, p: 0.2, stages: [grayscale: {channels: 3}]}
        - maybe: {name: blur, p: 0.1, stages: [gaussian_blur: {kernel_size: 9}]}
        - maybe: {name: solarize, p: 0.2, stages: [solarize]}
        - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  - views:
      name: local
      names: [local_1, local_2, local_3, local_4, local_5, local_6, local_7, local_8]
      stages:
        - random_resized_crop: {size: 96, scale: [0.05, 0.32], interpolation: bicubic}
        - random_flip
        - maybe:
            name: jitter
            p: 0.8
            stages: [color_jitter: {brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1, hsv: 8-bit}]
        - maybe: {name: grey, p: 0.2, stages: [grayscale: {channels: 3}]}
        - maybe: {name: blur, p: 0.5, stages: [gaussian_blur: {kernel_size: 9}]}
        - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}

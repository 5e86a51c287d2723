# SimCLR (Chen et al., 2020): two views of each image, from one decode.
name: simclr
source: {type: files, path: photos, field: image, labels: folders}
stages:
  - decode_image
  - views:
      names: [query, key]
      stages:
        - random_resized_crop: {size: 224}
        - random_flip
        - maybe:
            name: jitter
            p: 0.8
            stages: [color_jitter: {brightness: 0.8, contrast: 0.8, saturation: 0.8, hue: 0.2, hsv: 8-bit}]
        - maybe: {name: grey, p: 0.2, stages: [grayscale: {channels: 3}]}
        - maybe: {name: blur, p: 0.5, stages: [gaussian_blur: {kernel_size: 23}]}
        - normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}

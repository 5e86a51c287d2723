# Action recognition: a random clip of 16 frames, with one crop and one flip for all of them.
# The resize comes before the clip, so that its frames can be stored.
name: video
source: {type: files, path: videos, field: video, labels: folders}
stages:
  - decode_video                 # encoded bytes -> uint8 time x height x width x 3
  - resize: {size: 256}          # shorter side
  - random_clip: {frames: 16, stride: 4}
  - random_resized_crop: {size: 224}
  - random_flip
  - normalize: {mean: [0.45, 0.45, 0.45], std: [0.225, 0.225, 0.225]}   # float32 3 x 16 x 224 x 224

name: speech
source: {type: files, path: speech, field: audio, labels: folders}
stages:
  - decode_audio: {rate: 16000}
  - log_mel: {bins: 80, window_ms: 25, hop_ms: 10}
  - time_mask: {width: 40, count: 2}
  - frequency_mask: {width: 27, count: 2}
  - batch_by_length: {max_total: 20000}  # frames, with padding: 200 seconds

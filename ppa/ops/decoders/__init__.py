"""Decoders of image and audio files."""

"""Made-up data with the sizes and the decoding costs of the real thing, for `ppa demo`."""

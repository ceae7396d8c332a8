"""The quantize stage, and the calibration that gives its scales."""

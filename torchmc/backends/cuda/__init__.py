"""The primitive on CUDA, in Triton: one launch a pass, and no wait for the device."""

"""The two faces of the kernels: `sample`, and the MALA, HMC and NUTS optimizers."""

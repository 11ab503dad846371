"""Models with samplers of their own: the RBM, the Ising lattice and the finite chain."""
